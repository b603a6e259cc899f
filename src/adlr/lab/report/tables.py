"""The tables as plain text, ready for any format."""

from typing import NamedTuple

from adlr.lab import published
from adlr.lab.stats import TOO_FEW, Cell, Table, rate_label
from adlr.lab.store import Study


class Grid(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def grids(study: Study, table: Table) -> list[Grid]:
    found = [_by_rate(study, table)]
    if published.applies_to(study.setup):
        found.append(_published())
    if study.setup.validation:
        found.append(_best(study, table))
    return found


def metric_title(metric: str) -> str:
    return "accuracy (%)" if metric == "accuracy" else "loss"


def _by_rate(study: Study, table: Table) -> Grid:
    seeds = len({result["seed"] for result in study.results})
    verdicts = {(k, rate): table.verdicts(k, rate) for k in table.rows for rate in table.rates}
    marks = {mark for found in verdicts.values() for mark in found.values()}

    def text(label: str, rate: float | None) -> str:
        if (cell := table.cell(label, rate)) is None:
            return ""
        shown = "/".join(verdicts[label, rate].values()) if marks - {TOO_FEW} else ""
        return f"{_summary(cell, seeds)} {shown}".strip()

    rows = [
        [f"{label} (needs none)" if None in row else label, *(text(label, r) for r in table.rates)]
        for label, row in table.rows.items()
    ]
    notes = [f"Mean±standard deviation over {seeds} seeds." if seeds > 1 else "One seed."]
    if len(study.results) < study.planned:
        notes.append(f"Unfinished: {len(study.results):,} of {study.planned:,} runs are in.")
    if marks - {TOO_FEW}:
        notes.append(
            f"Marks are against {' / '.join(table.rivals)} at the same rate: + better, - worse, "
            "= no difference found (two-sided rank-sum test at 5%)."
        )
    if TOO_FEW in marks:
        which = "Where a mark is ?, there" if marks - {TOO_FEW} else "There"
        notes.append(f"{which} are too few seeds for the test to reject anything: it needs 4.")
    if any(result["diverged"] for result in study.results):
        notes.append("A run that diverged ranks last in the test, and has no part in the mean.")
    title = f"Test {metric_title(study.setup.metric)} by starting rate"
    return Grid(title, ["optimizer", *map(rate_label, table.rates)], rows, notes)


def _published() -> Grid:
    return Grid(
        "As published: 80,000 steps, 100 seeds",
        ["optimizer", *map(rate_label, published.RATES)],
        [[name, *cells] for name, cells in published.TABLE.items()],
        ["Georgakopoulos and Plagianakos (2017), Table 1. Marks are against SGD / Adam."],
    )


def _best(study: Study, table: Table) -> Grid:
    seeds, rows = len({result["seed"] for result in study.results}), []
    for label, row in table.rows.items():
        cell = row[rate := table.best_rate(label)]
        edge = len(row) > 1 and rate in (min(filter(None, row)), max(filter(None, row)))
        validation = _number(cell, cell.mean("validation"))
        rows.append([label, rate_label(rate) + " (edge)" * edge, validation, _summary(cell, seeds)])
    notes = [f"Picked on {study.setup.validation:,} examples held out from the training data."]
    if any("(edge)" in row[1] for row in rows):
        notes.append("At an edge of the grid, a better rate may lie beyond it: add one with --lr.")
    title = f"Each optimizer at its best starting rate: {metric_title(study.setup.metric)}"
    return Grid(title, ["optimizer", "rate", "validation", "test"], rows, notes)


def _summary(cell: Cell, seeds: int) -> str:
    text = _number(cell, cell.mean())
    if cell.deviation is not None:
        text += f"±{_number(cell, cell.deviation, digits=2)}"
    if 0 < cell.diverged < len(cell.runs):
        return f"{text} ({cell.diverged} of {len(cell.runs)} diverged)"
    return text if len(cell.runs) == seeds else f"{text} (n={len(cell.runs)})"


def _number(cell: Cell, value: float | None, digits: int = 4) -> str:
    if value is None:
        return "diverged"
    return f"{100 * value:.1f}" if cell.metric == "accuracy" else f"{value:.{digits}g}"
