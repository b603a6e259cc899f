"""The tables as Markdown, LaTeX and CSV. In each, a user's names stay text."""

import csv
import re
from collections.abc import Iterable, Sequence
from io import StringIO
from statistics import fmean, stdev

from tabulate import LATEX_ESCAPE_RULES, tabulate

from adlr.lab.report.stats import Table
from adlr.lab.report.tables import Grid

VERDICTS = {"win": "better", "tie": "no difference found", "loss": "worse", "?": "too few seeds"}
SCORES = ("test_accuracy", "test_loss", "validation_accuracy", "validation_loss")
LATEX = str.maketrans(
    LATEX_ESCAPE_RULES | {"±": r"$\pm$", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


def markdown(answer: Sequence[str], grids: Sequence[Grid]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)

    parts = list(map(escape, answer))
    for grid in grids:
        rows = [map(escape, row) for row in grid.rows]
        table = tabulate(rows, grid.header, "github", disable_numparse=True)
        parts += [f"## {grid.title}", table, escape(" ".join(grid.notes))]
    return "\n\n".join(parts) + "\n"


def latex(grids: Sequence[Grid]) -> str:
    parts = []
    for grid in grids:
        rows = [[text.translate(LATEX) for text in row] for row in grid.rows]
        caption = " ".join([f"{grid.title}.", *grid.notes]).translate(LATEX)
        table = tabulate(rows, grid.header, "latex_raw", disable_numparse=True)
        parts += [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", table, r"\end{table}"]
    return "\n".join(parts) + "\n"


def cells_csv(table: Table) -> str:
    """Without a search, a row that needs no rate stands once for each rate of its rivals."""
    header = ["optimizer", "lr", "needs_lr", "runs", "diverged", f"mean_{table.setup.metric}"]
    rows: list[list[object]] = [[*header, "deviation", *(f"against {r}" for r in table.rivals)]]
    for rate in [None] if table.setup.search else table.rates:
        column = table.tuned if table.setup.search else table.column(rate)
        for label, cell in column.items():
            scores, marks = cell.scores(), table.verdicts(label, column) or [""] * len(table.rivals)
            numbers = fmean(scores) if scores else None, stdev(scores) if scores[1:] else None
            counts = cell.rate or rate, bool(cell.rate), len(cell.runs), cell.diverged
            rows.append([label, *counts, *numbers, *map(VERDICTS.get, marks)])
    return _csv(rows)


def runs_csv(table: Table) -> str:
    keys = ("seed", "diverged", "steps_done", "seconds", *SCORES)
    rows = [
        [label, rate, *map(run.get, keys)]
        for label, row in [*table.rows.items(), *table.searches.items()]
        for rate, cell in row.items()
        for run in cell.runs
    ]
    return _csv([["optimizer", "lr", *keys], *rows])


def _csv(rows: Iterable[Sequence[object]]) -> str:
    def guard(value: object) -> object:  # a spreadsheet would take these for formulas
        return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in "=+-@" else value

    csv.writer(text := StringIO()).writerows(map(guard, row) for row in rows)
    return text.getvalue()
