"""Results gathered into a table of optimizers by starting rates."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean, stdev

from adlr.lab.settings import Method
from adlr.lab.store import Result


@dataclass
class Cell:
    runs: list[Result] = field(default_factory=list)

    @property
    def accuracies(self) -> list[float]:
        """In per cent, of the runs that did not diverge."""
        return [100 * a for run in self.runs if (a := run["test_accuracy"]) is not None]

    def __str__(self) -> str:
        finished = self.accuracies
        if not finished:
            return "diverged"
        spread = f" ± {stdev(finished):.1f}" if len(finished) > 1 else ""
        lost = len(self.runs) - len(finished)
        note = f" ({lost} of {len(self.runs)} diverged)" if lost else ""
        return f"{fmean(finished):.1f}{spread}{note}"


@dataclass
class Table:
    rows: dict[str, dict[float | None, Cell]]  # a row that needs no rate has the one key None

    @classmethod
    def of(cls, results: Iterable[Result]) -> "Table":
        rows: dict[str, dict[float | None, Cell]] = {}
        for result in results:
            method = Method(*(result["settings"][key] for key in Method.__dataclass_fields__))
            rows.setdefault(method.label, {}).setdefault(method.lr, Cell()).runs.append(result)
        return cls(rows)

    @property
    def rates(self) -> list[float]:
        return sorted({rate for row in self.rows.values() for rate in row if rate}, reverse=True)


def rate_label(rate: float) -> str:
    mantissa, exponent = f"{rate:e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"
