"""The figures as SVG, with one line for each optimizer."""

from collections.abc import Callable
from functools import partial
from io import StringIO
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from adlr.lab.report.stats import Cell, Table, rate_label

# Okabe and Ito's colours, then Tol's. Lines that coincide still show their dashes and markers.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#8a8a8a", "#e69f00", "#56b4e9"),
    *("#999933", "#aa4499", "#44aa99", "#cc6677"),
)
DASHES, MARKERS = ("-", (0, (4, 2)), (0, (1, 1.5)), (0, (5, 2, 1, 2))), "os^DvPX"
INK = "#010101"  # stands for the page's text colour, which follows dark mode
RC: Any = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor"), INK),
    **dict.fromkeys(("xtick.color", "ytick.color", "grid.color"), INK),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "text.parse_math"), False),
    **{"axes.grid": True, "grid.alpha": 0.12, "svg.fonttype": "none", "svg.hashsalt": "adlr"},
    **{"lines.markersize": 5, "markers.fillstyle": "none", "axes.titlesize": 11},
}
PANEL, ABREAST = (3.5, 2.8), 4  # inches, and panels in a row
PERCENTS = (0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 1)
NAMES = {"lr": "learning rate", "loss": "training loss"}


class Chart(NamedTuple):
    title: str
    panels: list[Callable[[Axes], None]]


def charts(table: Table) -> dict[str, Chart]:
    """Of each optimizer at its best rate if rates were searched, or else a panel for each rate."""
    columns = {f"starting rate {rate_label(r)}" if r else "": table.column(r) for r in table.rates}
    columns, test = (
        {"": table.tuned} if table.setup.search else columns,
        f"test_{table.setup.metric}",
    )

    def curves(name: str, x: str = "step") -> list[Callable[[Axes], None]]:
        return [partial(_curves, table, columns, title, name, x) for title in columns]

    found = {
        "test": Chart(f"Test {table.setup.metric}", curves(test)),
        "time": Chart("Test loss against wall time", curves("test_loss", "seconds")),
        "sensitivity": Chart("The score against the rate", [partial(_against_rate, table)]),
        "rate": Chart("Learning rate", curves("lr")),
        "loss": Chart("Training loss", curves("loss")),
    }
    if not (table.searches or (len(table.rates) > 1 and not table.setup.search)):
        del found["sensitivity"]
    if table.setup.search:
        found["overview"] = Chart(
            "Curves", [p for chart in found.values() for p in chart.panels][:3]
        )
    return found


def for_page(chart: Chart) -> list[str]:
    """Each panel apart, so that a narrow page can stack them."""
    with matplotlib.rc_context(RC):
        figures = [Figure(figsize=PANEL) for _ in chart.panels]
        for draw, figure in zip(chart.panels, figures, strict=True):
            draw(figure.add_axes((0.22, 0.17, 0.73, 0.72)))
        return [_inline(figure) for figure in figures]


def keys(table: Table) -> dict[str, str]:
    """A short piece of each optimizer's line, for the page's legend."""
    with matplotlib.rc_context(RC):
        figures = {label: Figure(figsize=(0.45, 0.14)) for label in table.rows}
        for label, figure in figures.items():
            figure.add_artist(Line2D([0, 0.5, 1], [0.5] * 3, markevery=[1], **_style(table, label)))
        return {label: _inline(figure) for label, figure in figures.items()}


def standalone(chart: Chart, table: Table) -> str:
    with matplotlib.rc_context(RC):
        count = len(chart.panels)
        columns, rows = min(count, ABREAST), -(-count // ABREAST)
        figure = Figure(figsize=(PANEL[0] * columns, PANEL[1] * rows))
        figure.subplots_adjust(wspace=0.38, hspace=0.45)
        for index, draw in enumerate(chart.panels):
            draw(figure.add_subplot(rows, columns, 1 + index))
        lines = [Line2D([], [], **_style(table, label)) for label in table.rows]
        place: Any = {"loc": "center left", "bbox_to_anchor": (0.91, 0.5), "handlelength": 3}
        figure.legend(lines, list(table.rows), frameon=False, **place)
        return _svg(figure, bbox_inches="tight")


def _style(table: Table, label: str) -> dict[str, Any]:
    at = list(table.rows).index(label)
    kinds: Any = {"color": COLOURS, "linestyle": DASHES, "marker": MARKERS}
    return {name: choices[at % len(choices)] for name, choices in kinds.items()}


def _curves(
    table: Table, columns: dict[str, dict[str, Cell]], title: str, name: str, x: str, axes: Axes
) -> None:
    """A line is the mean over seeds, and a cross the last point of a run that diverged."""
    runs = [run for cells in columns.values() for cell in cells.values() for run in cell.runs]
    shown = [run for run in runs if not run["diverged"]] or runs  # others would flatten the rest
    _scale(
        axes, name, [v for run in shown for v in run["curves"].get(name, {"values": []})["values"]]
    )
    axes.set(title=title, xlabel=x)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=x == "step"))
    for at, (label, cell) in enumerate(columns[title].items()):
        style, points = _style(table, label), [_points(run, name, x) for run in cell.runs]
        values = np.full((len(points), max(map(len, points)), 2), np.nan)
        for row, own, run in zip(values, points, cell.runs, strict=True):
            row[: len(own)] = own
            if run["diverged"] and len(own):
                end = own[-1, 0], np.clip(own[-1, 1], *axes.get_ylim())
                axes.plot(*end, "x", color=style["color"], clip_on=False)
        if length := values.shape[1]:
            gap = max(1, length // 4)  # markers take turns
            across, ys = np.nanmean(values[..., 0], 0), values[..., 1]
            axes.plot(across, np.nanmean(ys, 0), markevery=(at * -(-gap // 4) % gap, gap), **style)
            band = np.nanmin(ys, 0), np.nanmax(ys, 0)
            axes.fill_between(across, *band, color=style["color"], alpha=0.1, linewidth=0)


def _points(run: Any, name: str, x: str) -> Any:
    curve = run["curves"].get(name, {"steps": [], "values": []})
    across = curve["steps"]
    if x == "seconds":  # format 1 has only the run's whole time
        whole = {"steps": [0, run["steps_done"]], "values": [0, run["seconds"]]}
        across = np.interp(across, *run["curves"].get("seconds", whole).values())
    return np.column_stack([across, curve["values"]])


def _against_rate(table: Table, axes: Axes) -> None:
    """A level line is an optimizer with no rate to choose, and a cross a rate that diverged."""
    split, rows = (
        ("validation", table.rows | table.searches) if table.setup.search else ("test", table.rows)
    )
    rates = sorted({rate for row in rows.values() for rate in row if rate})
    scores = {
        label: {rate: row[rate].scores(split, table.setup.search) for rate in row}
        for label, row in rows.items()
    }
    everyone = [np.mean(s) for row in scores.values() for s in row.values() if s]
    _scale(axes, f"{split}_{table.setup.metric}", everyone)
    axes.set(xscale="log", xlabel="rate")
    for label in table.rows:
        style, row = _style(table, label), scores[label]
        own = sorted(filter(None, row)) or [rates[0], rates[-1]]
        axes.plot(own, [np.mean(row.get(None) or row.get(r) or np.nan) for r in own], **style)
        lost = [rate for rate, cell in rows[label].items() if rate and cell.diverged]
        edge = [0.02 if table.setup.sign > 0 else 0.98] * len(lost)
        axes.plot(lost, edge, "x", color=style["color"], transform=axes.get_xaxis_transform())
    axes.xaxis.set_major_formatter(lambda rate, _: rate_label(rate))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _scale(axes: Axes, name: str, values: list[Any]) -> None:
    axes.set_ylabel(NAMES.get(name, name.replace("_", " ", 1)))
    accuracy, low, high = name.endswith("_accuracy"), min(values or [0]), max(values or [1])
    if values and not accuracy and low >= 0 and high > 0:  # a user's loss may be negative
        low = min(value for value in values if value > 0)
        margin = max(high / low, 2) ** 0.05
        axes.set(yscale="log", ylim=(low / margin, high * margin))
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        if high < 100 * low:
            axes.yaxis.set_major_locator(
                LogLocator(subs=(1, 2, 5)) if high > 4 * low else MaxNLocator(5)
            )
    elif accuracy and 0.95 < high <= 1 and low < 0.9:  # spreads the lines that crowd near 100%
        scale = (lambda y: -np.log(np.maximum(1.01 - y, 1e-9)), lambda y: 1.01 - np.exp(-y))
        axes.set_yscale("function", functions=scale)
        axes.set(yticks=PERCENTS, ylim=(low - 0.05, 1.001))
    else:
        margin = 0.05 * (high - low or 1)
        axes.set_ylim(low - margin, high + margin)
    if accuracy:
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")


def _inline(figure: Figure) -> str:
    svg = _svg(figure, transparent=True)
    return svg[svg.index("<svg") :].replace(INK, "currentColor")


def _svg(figure: Figure, **options: Any) -> str:
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text := StringIO(), format="svg", metadata=blank, **options)
    return text.getvalue()
