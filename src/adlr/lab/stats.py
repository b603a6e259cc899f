"""Results gathered into cells of optimizers by starting rates, and tests between cells."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev
from typing import Any, cast

from scipy.stats import mannwhitneyu

from adlr.lab.settings import OURS, Method
from adlr.lab.store import Result

LEVEL = 0.05
TOO_FEW, ABSENT = "?", "."


@dataclass
class Cell:
    metric: str  # accuracy or loss
    runs: list[Result] = field(default_factory=list)

    def scores(self, split: str = "test") -> list[float]:
        """Of the runs that did not diverge."""
        key = f"{split}_{self.metric}"
        return [cast(dict[str, Any], run)[key] for run in self.runs if not run["diverged"]]

    @property
    def diverged(self) -> int:
        return sum(run["diverged"] for run in self.runs)

    def mean(self, split: str = "test") -> float | None:
        return fmean(scores) if (scores := self.scores(split)) else None

    @cached_property
    def deviation(self) -> float | None:
        return stdev(scores) if len(scores := self.scores()) > 1 else None

    def merits(self, split: str = "test") -> list[float]:
        """One for every run: higher is better, and a run that diverged is the worst."""
        sign = 1 if self.metric == "accuracy" else -1
        return [sign * score for score in self.scores(split)] + [-math.inf] * self.diverged


def verdict(ours: Cell, theirs: Cell) -> str:
    """+, = or - by the two-sided rank-sum test; ? if no outcome at all could reach the level."""
    a, b = ours.merits(), theirs.merits()
    if 2 / math.comb(len(a) + len(b), len(a)) >= LEVEL:
        return TOO_FEW
    if len({*a, *b}) == 1:
        return "="
    test = mannwhitneyu(a, b, alternative="two-sided")
    if test.pvalue >= LEVEL:
        return "="
    return "+" if test.statistic > len(a) * len(b) / 2 else "-"


@dataclass
class Table:
    rows: dict[str, dict[float | None, Cell]]  # a row that needs no rate has the one key None

    @classmethod
    def of(cls, results: Iterable[Result], metric: str) -> Table:
        rows: dict[str, dict[float | None, Cell]] = {}
        for result in results:
            method = Method(*(result["settings"][key] for key in Method.__dataclass_fields__))
            row = rows.setdefault(method.label, {})
            row.setdefault(method.lr, Cell(metric)).runs.append(result)
        return cls(rows)

    @cached_property
    def rates(self) -> list[float | None]:
        rates = {rate for row in self.rows.values() for rate in row if rate}
        return [*sorted(rates, reverse=True)] or [None]

    @cached_property
    def rivals(self) -> list[str]:
        """The rows that the others are tested against: all but adlr's, or all but the first."""
        others = [label for label in self.rows if not label.startswith(OURS)]
        return others[1:] if len(others) == len(self.rows) else others

    def cell(self, label: str, rate: float | None) -> Cell | None:
        return self.rows[label].get(rate) or self.rows[label].get(None)

    def column(self, rate: float | None) -> dict[str, Cell]:
        return {label: cell for label in self.rows if (cell := self.cell(label, rate))}

    def verdicts(self, column: dict[str, Cell]) -> dict[str, list[str]]:
        """Of each cell against those of the rivals."""

        def against(cell: Cell, rival: str) -> str:
            return verdict(cell, column[rival]) if rival in column else ABSENT

        return {
            label: [] if label in self.rivals else [against(cell, rival) for rival in self.rivals]
            for label, cell in column.items()
        }

    def best_rate(self, label: str) -> float | None:
        """On the validation split: the least divergence first, then the best mean."""

        def merit(rate: float | None) -> tuple[float, float]:
            cell = self.rows[label][rate]
            finite = [value for value in cell.merits("validation") if value > -math.inf]
            return -cell.diverged / len(cell.runs), fmean(finite or [0.0])

        return max(self.rows[label], key=merit)


def rate_label(rate: float | None) -> str:
    if rate is None:
        return "needs none"
    mantissa, exponent = f"{rate:e}".split("e")
    return f"{float(mantissa):.7g}e{int(exponent)}"
