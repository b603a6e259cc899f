"""Curves as inline SVG: one panel per starting rate, one line per optimizer."""

from io import StringIO
from itertools import cycle
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, PercentFormatter

from adlr.lab.stats import Cell, Table, rate_label

AXES = {"accuracy": "linear", "lr": "log", "loss": "log"}
COLOURS = ("#0072b2", "#009e73", "#cc79a7", "#d55e00", "#8a8a8a", "#e69f00", "#56b4e9")  # Okabe-Ito
INK = "#010101"  # stands for the page's text colour, which follows dark mode
RC = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor"), INK),
    **dict.fromkeys(("xtick.color", "ytick.color", "grid.color"), INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.12,
    "svg.fonttype": "none",
    "svg.hashsalt": "adlr",
    "ytick.minor.size": 0,
}


class Style(NamedTuple):
    colour: str
    dashed: bool  # the optimizers that need no rate, which repeat in every panel


def styles(table: Table) -> dict[str, Style]:
    rows = zip(table.rows.items(), cycle(COLOURS))
    return {label: Style(colour, None in row) for (label, row), colour in rows}


def panels(table: Table, name: str) -> list[str]:
    rates: list[float | None] = [*table.rates] or [None]
    with matplotlib.rc_context(RC):  # type: ignore[arg-type]
        axes = [_panel(table, name, rate) for rate in rates]
        low, high = zip(*(panel.get_ylim() for panel in axes), strict=True)
        for panel in axes:
            panel.set_ylim(min(low), max(high))
        return [_svg(panel) for panel in axes]


def _panel(table: Table, name: str, rate: float | None) -> Axes:
    axes = Figure(figsize=(3.3, 2.7)).add_axes((0.18, 0.17, 0.77, 0.72))
    axes.set(yscale=AXES[name], xlabel="step")
    axes.set_title(f"starting rate {rate_label(rate)}" if rate else "", size=11)
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0) if name == "accuracy" else LogFormatter())
    for label, style in styles(table).items():
        if cell := table.rows[label].get(None if style.dashed else rate):
            _draw(axes, cell, name, style)
    return axes


def _draw(axes: Axes, cell: Cell, name: str, style: Style) -> None:
    """The mean over seeds and their range. A cross marks the last point of a diverged run."""
    curves = [run["curves"][name] for run in cell.runs]
    steps = max((curve["steps"] for curve in curves), key=len)
    values = np.full((len(curves), len(steps)), np.nan)
    for row, curve, run in zip(values, curves, cell.runs, strict=True):
        row[: len(curve["values"])] = curve["values"]
        if run["test_accuracy"] is None:
            axes.plot(curve["steps"][-1:], curve["values"][-1:], "x", color=style.colour)
    if steps:
        axes.plot(steps, np.nanmean(values, 0), "--" if style.dashed else "-", color=style.colour)
        low, high = np.nanmin(values, 0), np.nanmax(values, 0)
        axes.fill_between(steps, low, high, color=style.colour, alpha=0.15, linewidth=0)


def _svg(axes: Axes) -> str:
    figure, text = axes.get_figure(root=True), StringIO()
    assert figure is not None
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", transparent=True, metadata=blank)
    svg = text.getvalue()
    return svg[svg.index("<svg") :].replace(INK, "currentColor")
