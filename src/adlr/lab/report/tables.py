"""The tables as plain text, ready for any format."""

from typing import NamedTuple

from adlr.lab import published
from adlr.lab.stats import ABSENT, TOO_FEW, Cell, Table, rate_label
from adlr.lab.store import Study

DECIDED = {"+", "=", "-"}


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


def _by_rate(study: Study, table: Table) -> Grid:
    seeds = _seeds(study)
    columns, marks = _marked(table, [table.column(rate) for rate in table.rates], seeds)
    rows = [
        [f"{label} (needs none)" if None in row else label, *(c.get(label, "") for c in columns)]
        for label, row in table.rows.items()
    ]
    notes = [f"Mean±standard deviation over {seeds} seeds." if seeds > 1 else "One seed."]
    if len(study.results) < study.planned:
        notes.append(f"Unfinished: {len(study.results):,} of {study.planned:,} runs are in.")
    if marks & DECIDED:
        notes.append(
            f"Marks are against {' / '.join(table.rivals)} in the same column: + better, - worse, "
            "= no difference found (two-sided rank-sum test at 5%)"
            + ("; a dot where the rival has no run." if ABSENT in marks else ".")
        )
    if TOO_FEW in marks:
        which = "Where a mark is ?, there" if marks & DECIDED else "There"
        notes.append(f"{which} are too few seeds for the test to reject anything: it needs 4.")
    if any(result["diverged"] for result in study.results):
        notes.append("A run that diverged ranks last in the test, and has no part in the mean.")
    title = f"Test {_metric_title(study)} by starting rate"
    return Grid(title, ["optimizer", *map(rate_label, table.rates)], rows, notes)


def _published() -> Grid:
    return Grid(
        "As published: 80,000 steps, 100 seeds",
        ["optimizer", *map(rate_label, published.RATES)],
        [[name, *cells] for name, cells in published.TABLE.items()],
        ["Georgakopoulos and Plagianakos (2017), Table 1. Marks are against SGD / Adam."],
    )


def _best(study: Study, table: Table) -> Grid:
    rates = {label: table.best_rate(label) for label in table.rows}
    best = {label: table.rows[label][rate] for label, rate in rates.items()}
    (tests,), _ = _marked(table, [best], _seeds(study))
    rows = []
    for label, cell in best.items():
        tried = sorted(filter(None, table.rows[label]))
        edge = len(tried) > 1 and rates[label] in (tried[0], tried[-1])
        validation = _number(cell, cell.mean("validation"))
        rows.append([label, rate_label(rates[label]) + " (edge)" * edge, validation, tests[label]])
    notes = [f"Picked on {study.setup.validation:,} examples held out from the training data."]
    if any("(edge)" in row[1] for row in rows):
        notes.append("At an edge of the grid, a better rate may lie beyond it: add one with --lr.")
    title = f"Each optimizer at its best starting rate: {_metric_title(study)}"
    return Grid(title, ["optimizer", "rate", "validation", "test"], rows, notes)


def _marked(
    table: Table, columns: list[dict[str, Cell]], seeds: int
) -> tuple[list[dict[str, str]], set[str]]:
    """Each cell's text, and the marks that occur. They are left out if none decides anything."""
    verdicts = [table.verdicts(column) for column in columns]
    marks = {mark for column in verdicts for found in column.values() for mark in found}

    def text(cell: Cell, found: list[str]) -> str:
        return f"{_summary(cell, seeds)} {'/'.join(found) if marks & DECIDED else ''}".strip()

    pairs = zip(columns, verdicts, strict=True)
    return [{k: text(cell, found[k]) for k, cell in cells.items()} for cells, found in pairs], marks


def _seeds(study: Study) -> int:
    return len({result["seed"] for result in study.results})


def _metric_title(study: Study) -> str:
    return "accuracy (%)" if study.setup.metric == "accuracy" else "loss"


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
