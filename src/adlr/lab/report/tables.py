"""The tables as plain text, ready for any format."""

from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from adlr.lab import published
from adlr.lab.report.answer import search_cost
from adlr.lab.report.stats import TOO_FEW, Cell, Table, number, rate_label
from adlr.lab.results import duration


class Grid(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def grids(table: Table) -> list[Grid]:
    found = [_scores(table), _costs(table)] if table.tuned else []
    if not table.setup.search:
        found.append(_by_rate(table))
    if published.applies_to(table.setup):
        header = ["optimizer", *map(rate_label, published.RATES)]
        rows = [[name, *cells] for name, cells in published.TABLE.items()]
        note = "Georgakopoulos and Plagianakos (2017), Table 1. In brackets: against SGD, Adam."
        found.append(Grid("As published: 80,000 steps, 100 seeds", header, rows, [note]))
    return found


def _scores(table: Table) -> Grid:
    rows = []
    for label, cell in table.tuned.items():
        tried = sorted(filter(None, table.searches.get(label, {}) | table.rows[label]))
        edge = " (edge)" * (len(tried) > 1 and cell.rate in (tried[0], tried[-1]))
        scores = [_summary(table, cell, best) for best in (True, False)]
        rows.append([label, rate_label(cell.rate) + edge, *scores])
    notes = [_seeds_note(table), "Rates and checks are picked on the validation split."]
    if any("(edge)" in row[1] for row in rows):
        notes.append("At an edge of the grid, a better rate may lie beyond it.")
    header = ["optimizer", "rate", "at the best check", "at the end"]
    return Grid(f"Test {_metric_title(table)}", header, rows, notes)


def _costs(table: Table) -> Grid:
    """The target is the score at which the best rival ends, or else the best of all."""
    setup, cells = table.setup, table.tuned
    setter = next((label for label in cells if label not in table.ours), next(iter(cells)))
    target, rows = fmean(cells[setter].scores() or [np.nan]), []
    for label, cell in cells.items():
        curves = [r["curves"][f"test_{setup.metric}"] for r in cell.runs if not r["diverged"]]
        checks: dict[int, list[float]] = {}
        for curve in curves:
            for step, value in zip(curve["steps"], curve["values"], strict=True):
                checks.setdefault(step, []).append(value)
        there = [step for step in checks if setup.sign * (fmean(checks[step]) - target) >= 0]
        reached = f"{min(there):,}" if there else "never"
        (runs, steps, seconds), each = search_cost(table, label), [r["seconds"] for r in cell.runs]
        search = f"{runs} runs, {steps:,} steps, {duration(seconds)}" if runs else "none"
        rows.append([label, search, duration(fmean(each)), reached])
    goal = number(setup, target) + "%" * (setup.metric == "accuracy")
    note = f"{goal} is where {setter} ends. A mean over seeds reaches it at one of its checks."
    return Grid("Cost", ["optimizer", "the search", "one run", f"steps to {goal}"], rows, [note])


def _by_rate(table: Table) -> Grid:
    columns = {rate: table.column(rate) for rate in table.rates}
    marks = {(k, rate): table.verdicts(k, cells) for rate, cells in columns.items() for k in cells}
    words = {word for found in marks.values() for word in found}
    decided = words & {"win", "tie", "loss"}

    def text(label: str, rate: float | None) -> str:
        if not (cell := columns[rate].get(label)):
            return ""
        found = ", ".join(marks[label, rate]) if decided else ""
        return _summary(table, cell) + f" ({found})" * bool(found)

    notes = [_seeds_note(table)]
    if any(None in row for row in table.rows.values()) and len(table.rates) > 1:
        notes.append("An optimizer that finds its own rate has the same runs in every column.")
    if decided:
        rivals = ", ".join(table.rivals)
        notes.append(f"In brackets: against {rivals} in that column, by a rank-sum test at 5%.")
    if TOO_FEW in words:
        notes.append("There are too few seeds for the test to reject anything: it needs 4.")
    rows = [[label, *(text(label, rate) for rate in table.rates)] for label in table.rows]
    title = f"Test {_metric_title(table)} at the end, by starting rate"
    return Grid(title, ["optimizer", *map(rate_label, table.rates)], rows, notes)


def _seeds(table: Table) -> int:
    return max(len(cell.runs) for row in table.rows.values() for cell in row.values())


def _seeds_note(table: Table) -> str:
    seeds = _seeds(table)
    return f"Mean±standard deviation over {seeds} seeds." if seeds > 1 else "One seed."


def _metric_title(table: Table) -> str:
    return "accuracy (%)" if table.setup.metric == "accuracy" else table.setup.metric


def _summary(table: Table, cell: Cell, best: bool = False) -> str:
    if not (scores := cell.scores(best=best)):
        return "diverged"
    text, count = number(cell.setup, fmean(scores)), len(cell.runs)
    if len(scores) > 1:
        text += f"±{number(cell.setup, stdev(scores), digits=2)}"
    for fate, runs in (("diverged", cell.diverged), ("dead", cell.dead)):
        text += f" ({runs} of {count} {fate})" * bool(runs)
    return text + f" (n={count})" * (count < _seeds(table))
