"""Results gathered into cells of optimizers by rates, and tests between cells."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from scipy.stats import PermutationMethod, mannwhitneyu

from adlr.lab.results import Merit, Result, best_of, is_dead, merit, score
from adlr.lab.settings import SEARCH_SEED, Setup
from adlr.lab.study.store import Study

LEVEL = 0.05
TOO_FEW = "?"


@dataclass(eq=False)
class Cell:
    setup: Setup
    rate: float | None
    runs: list[Result] = field(default_factory=list)

    def scores(self, split: str = "test", best: bool = False) -> list[float]:
        """Of the runs that did not diverge: at the end, or at the best validation check."""
        found = (score(run, self.setup, f"{split}_{self.setup.metric}", best) for run in self.runs)
        return [value for value in found if value is not None]

    @property
    def diverged(self) -> int:
        return sum(run["diverged"] for run in self.runs)

    @property
    def dead(self) -> int:
        return sum(is_dead(run, self.setup) for run in self.runs)

    @property
    def failures(self) -> float:
        return (self.diverged + self.dead) / len(self.runs)

    def merits(self, best: bool = False) -> list[float]:
        """One for every run: higher is better, and a run that diverged is the worst."""
        return [self.setup.sign * s for s in self.scores(best=best)] + [-math.inf] * self.diverged

    def rank(self) -> tuple[float, float]:
        """By the test score at the best validation check, after the least divergence."""
        finite = [value for value in self.merits(best=True) if value > -math.inf]
        return -self.diverged / len(self.runs), fmean(finite or [0.0])

    def validated(self) -> Merit:
        merits = [merit(run, self.setup) for run in self.runs]
        finite = [found for found in merits if found.score > -math.inf] or merits
        return Merit(*map(fmean, zip(*finite, strict=True)))


def compared(ours: Cell, theirs: Cell, best: bool = False) -> tuple[str, float]:
    """Win, tie or loss by the two-sided rank-sum test, and its p. Permutations allow for ties."""
    a, b = ours.merits(best), theirs.merits(best)
    if 2 / math.comb(len(a) + len(b), len(a)) >= LEVEL or min(len(a), len(b)) < 2:
        return TOO_FEW, math.nan
    test = mannwhitneyu(a, b, method=PermutationMethod(rng=0))
    side = "win" if test.statistic > len(a) * len(b) / 2 else "loss"
    return side if test.pvalue < LEVEL else "tie", float(test.pvalue)


class Table:
    """`rows` has the runs that are reported, and `searches` those that only looked for a rate."""

    def __init__(self, study: Study) -> None:
        self.setup, order = study.setup, {name: at for at, name in enumerate(study.planned)}
        self.rows: dict[str, dict[float | None, Cell]] = {}
        self.searches: dict[str, dict[float | None, Cell]] = {}
        self.ours: set[str] = set()
        versions = Counter(
            label for label, _ in {(r.method.label, r.method.code) for r in study.results}
        )
        for run in sorted(study.results, key=lambda run: order.get(run.name, len(order))):
            method, result = run.method, study.results[run]
            code = f"code {method.code}" if method.code else f"adlr {result['versions']['adlr']}"
            label = f"{method.label} ({code})" if versions[method.label] > 1 else method.label
            self.ours |= {label} if method.is_ours else set()
            searching = self.setup.search and run.seed == SEARCH_SEED
            row = (self.searches if searching else self.rows).setdefault(label, {})
            row.setdefault(method.lr, Cell(self.setup, method.lr)).runs.append(result)

    @cached_property
    def rates(self) -> list[float | None]:
        rates = {rate for row in self.rows.values() for rate in row if rate}
        return [*sorted(rates, reverse=True)] or [None]

    @cached_property
    def rivals(self) -> list[str]:
        """The rows that the others are tested against: all but adlr's, or all but the first."""
        others = [label for label in self.rows if label not in self.ours]
        return others if self.ours else others[1:]

    @cached_property
    def tuned(self) -> dict[str, Cell]:
        """Each optimizer at the rate that validates best, from the winner down."""

        def chosen(label: str) -> Cell:
            row, searched = self.rows[label], self.searches.get(label, {})
            # An earlier search, with fewer seeds, may have settled on another rate.
            sound = {
                rate: (len(c.runs) * self.setup.search, -c.failures) for rate, c in row.items()
            }
            rates = [rate for rate in row if sound[rate] == max(sound.values())]
            merits = {rate: (searched.get(rate) or row[rate]).validated() for rate in rates}
            return row[best_of(merits, self.setup)]

        cells = {label: chosen(label) for label in self.rows} if self.setup.validation else {}
        return dict(sorted(cells.items(), key=lambda item: item[1].rank(), reverse=True))

    def column(self, rate: float | None) -> dict[str, Cell]:
        return {k: cell for k, row in self.rows.items() if (cell := row.get(rate) or row.get(None))}

    def verdicts(self, label: str, cells: dict[str, Cell]) -> list[str]:
        """Of one cell against each rival in its column."""
        rivals = [] if label in self.rivals else self.rivals
        return [compared(cells[label], cells[r])[0] if r in cells else "-" for r in rivals]


def rate_label(rate: float | None) -> str:
    if rate is None:
        return "its own"
    mantissa, exponent = f"{rate:e}".split("e")
    return f"{float(mantissa):.7g}e{int(exponent)}"


def number(setup: Setup, value: float, digits: int = 4) -> str:
    return f"{100 * value:.1f}" if setup.metric == "accuracy" else f"{value:.{digits}g}"
