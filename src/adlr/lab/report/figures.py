"""The figures as SVG: one panel per starting rate, one line per optimizer."""

from collections.abc import Callable, Sequence
from functools import partial
from io import StringIO
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter, MaxNLocator, NullFormatter, PercentFormatter

from adlr.lab.stats import Cell, Table, rate_label

# Okabe and Ito's colours, then Tol's.
COLOURS = (
    *("#0072b2", "#009e73", "#cc79a7", "#d55e00", "#8a8a8a", "#e69f00", "#56b4e9"),
    *("#999933", "#aa4499", "#44aa99", "#cc6677"),
)
INK = "#010101"  # stands for the page's text colour, which follows dark mode
RC: Any = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor"), INK),
    **dict.fromkeys(("xtick.color", "ytick.color", "grid.color"), INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.12,
    "svg.fonttype": "none",
    "svg.hashsalt": "adlr",
    "text.parse_math": False,
}
PANEL = (3.3, 2.7)  # inches
ABREAST = 4
MARGIN = 0.05


class Style(NamedTuple):
    colour: str
    dashed: bool  # the optimizers that need no rate, which repeat in every panel

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": "--" if self.dashed else "-"}


class Chart(NamedTuple):
    title: str
    panels: list[Callable[[Axes], None]]


def styles(table: Table) -> dict[str, Style]:
    rows = enumerate(table.rows.items())
    return {label: Style(COLOURS[i % len(COLOURS)], None in row) for i, (label, row) in rows}


def charts(table: Table, metric: str) -> dict[str, Chart]:
    def curves(title: str, name: str) -> Chart:
        limits = _limits(table, name)
        return Chart(title, [partial(_curves, table, name, limits, rate) for rate in table.rates])

    found = {
        "test": curves(f"Test {metric}", f"test_{metric}"),
        "rate": curves("Learning rate", "lr"),
        "loss": curves("Training loss", "loss"),
    }
    if len(table.rates) > 1:
        title = f"Final test {metric} against starting rate"
        found["sensitivity"] = Chart(title, [partial(_against_rate, table, metric)])
    return found


def for_page(chart: Chart) -> list[str]:
    """Each panel apart, so that a narrow page can stack them."""
    with matplotlib.rc_context(RC):
        size = PANEL if len(chart.panels) > 1 else (1.3 * PANEL[0], 1.2 * PANEL[1])
        figures = [Figure(figsize=size) for _ in chart.panels]
        _draw(chart, [figure.add_axes((0.19, 0.17, 0.75, 0.72)) for figure in figures])
        svgs = [_svg(figure, transparent=True) for figure in figures]
    return [svg[svg.index("<svg") :].replace(INK, "currentColor") for svg in svgs]


def standalone(chart: Chart, table: Table) -> str:
    with matplotlib.rc_context(RC):
        count = len(chart.panels)
        columns, rows = min(count, ABREAST), -(-count // ABREAST)
        figure = Figure(figsize=(PANEL[0] * columns, PANEL[1] * rows))
        figure.subplots_adjust(wspace=0.3, hspace=0.45)
        _draw(chart, [figure.add_subplot(rows, columns, 1 + index) for index in range(count)])
        figure.supylabel(chart.title, size=10, x=0.125 - 0.7 / figure.get_figwidth())
        lines = {label: Line2D([], [], **style.line) for label, style in styles(table).items()}
        place: Any = {"loc": "center left", "bbox_to_anchor": (0.91, 0.5)}
        figure.legend(lines.values(), lines.keys(), frameon=False, **place)
        return _svg(figure, bbox_inches="tight")


def _draw(chart: Chart, panels: Sequence[Axes]) -> None:
    for draw, axes in zip(chart.panels, panels, strict=True):
        draw(axes)


def _curves(
    table: Table, name: str, limits: tuple[float, float], rate: float | None, axes: Axes
) -> None:
    axes.set_title(f"starting rate {rate_label(rate)}" if rate else "", size=11)
    axes.set_xlabel("step")
    _scale(axes, name, *limits)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    for label, style in styles(table).items():
        if cell := table.cell(label, rate):
            _curve(axes, cell, name, style)


def _curve(axes: Axes, cell: Cell, name: str, style: Style) -> None:
    """A cross marks the last point of a run that diverged."""
    curves = [run["curves"][name] for run in cell.runs]
    steps = max((curve["steps"] for curve in curves), key=len)
    values = np.full((len(curves), len(steps)), np.nan)
    for row, curve in zip(values, curves, strict=True):
        row[: len(curve["values"])] = curve["values"]
    lost = [curve for curve, run in zip(curves, cell.runs, strict=True) if run["diverged"]]
    if ends := {(c["steps"][-1], c["values"][-1]) for c in lost if c["steps"]}:
        x, y = zip(*ends, strict=True)
        axes.plot(x, np.clip(y, *axes.get_ylim()), "x", color=style.colour, clip_on=False)
    if steps:
        _band(axes, steps, np.nanmin(values, 0), np.nanmean(values, 0), np.nanmax(values, 0), style)


def _against_rate(table: Table, metric: str, axes: Axes) -> None:
    rates = [rate for rate in table.rates if rate]
    axes.set(xscale="log", xlabel="starting rate")
    _scale(axes, f"test_{metric}", *_limits(table, f"test_{metric}", last=True))
    for label, style in styles(table).items():
        cells = {rate: cell for rate in rates if (cell := table.cell(label, rate))}
        scores = [cell.scores() or [np.nan] for cell in cells.values()]
        low, mean, high = ([how(each) for each in scores] for how in (np.min, np.mean, np.max))
        _band(axes, [*cells], low, mean, high, style)
        lost = [rate for rate, cell in cells.items() if cell.diverged]
        edge = [0.02 if metric == "accuracy" else 0.98] * len(lost)
        axes.plot(lost, edge, "x", color=style.colour, transform=axes.get_xaxis_transform())
    labelled = rates[:: 1 + len(rates) // 7]
    axes.set_xticks(labelled, map(rate_label, labelled))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _band(axes: Axes, x: Any, low: Any, mean: Any, high: Any, style: Style) -> None:
    axes.plot(x, mean, marker="." if len(x) < 8 and not style.dashed else "", **style.line)
    axes.fill_between(x, low, high, color=style.colour, alpha=0.15, linewidth=0)


def _limits(table: Table, name: str, last: bool = False) -> tuple[float, float]:
    """The range of a curve, or of its ends, in all runs. Diverged ones would flatten the rest."""
    runs = [run for row in table.rows.values() for cell in row.values() for run in cell.runs]
    shown = [run for run in runs if not run["diverged"]] or runs
    values = np.concatenate([run["curves"][name]["values"][-1 if last else 0 :] for run in shown])
    if name != "test_accuracy" and values.any() and values.min() >= 0:
        values = values[values > 0]  # for a logarithmic axis
    return (values.min(), values.max()) if values.size else (0.0, 1.0)


def _scale(axes: Axes, name: str, low: float, high: float) -> None:
    if name != "test_accuracy" and low > 0:  # a user's loss may be negative
        margin = max(high / low, 2) ** MARGIN
        axes.set(yscale="log", ylim=(low / margin, high * margin))
        axes.yaxis.set_major_formatter(LogFormatter())
        axes.yaxis.set_minor_formatter(LogFormatter())
        return
    margin = MARGIN * (high - low or 1)
    axes.set_ylim(low - margin, high + margin)
    if name == "test_accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _svg(figure: Figure, **options: Any) -> str:
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text := StringIO(), format="svg", metadata=blank, **options)
    return text.getvalue()
