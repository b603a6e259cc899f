"""What a finished run leaves behind."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from adlr.lab.errors import InputError
from adlr.lab.settings import Run, Setup

FORMAT = 2
TIED_EXAMPLES = 2.5


class Merit(NamedTuple):
    score: float  # higher is better
    loss: float


class Curve(TypedDict):
    steps: list[int]
    values: list[float]


class Result(TypedDict):
    format: int
    settings: dict[str, Any]
    seed: int
    versions: dict[str, str]
    device: str
    seconds: float
    steps_done: int
    diverged: bool
    # None if the run diverged, or if the task has no such number.
    test_accuracy: float | None
    test_loss: float | None
    validation_accuracy: float | None
    validation_loss: float | None
    curves: dict[str, Curve]
    untrained: NotRequired[float | None]  # the score that takes no training


def require_format(path: Path | str, version: int) -> None:
    if version not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {version}, and this adlr reads {FORMAT}: upgrade adlr")


def run_of(result: Result) -> Run:
    return Run.from_json(result["settings"], result["seed"])


def score(result: Result, setup: Setup, name: str, best: bool = False) -> float | None:
    """A curve's last value, or that at the best validation check. None if the run diverged."""
    curve = result["curves"].get(name)
    if result["diverged"] or not (curve and curve["steps"]):
        return None
    picked = best and setup.validation
    step = best_of(_checks(result, setup), setup) if picked else curve["steps"][-1]
    return curve["values"][curve["steps"].index(step)]


def merit(result: Result, setup: Setup) -> Merit:
    """How good the best validation check was."""
    if result["diverged"]:
        return Merit(-math.inf, math.inf)
    checks = _checks(result, setup)
    return checks[best_of(checks, setup)]


def best_of[Key](merits: Mapping[Key, Merit], setup: Setup) -> Key:
    """The highest score. Among accuracies that differ by a few examples, the loss decides."""
    counted = setup.metric == "accuracy" and setup.validation > 0
    margin = TIED_EXAMPLES / setup.validation if counted else 0
    least = max(merit.score for merit in merits.values()) - margin
    return min((key for key in merits if merits[key].score >= least), key=lambda k: merits[k].loss)


def is_dead(result: Result, setup: Setup) -> bool:
    """Whether the run is no better than a model that has learnt nothing."""
    best = setup.metric != "accuracy"  # a loss also ends that high by overfitting
    found = score(result, setup, f"{setup.judged}_{setup.metric}", best)
    untrained = result.get("untrained")
    return found is not None and untrained is not None and setup.sign * (found - untrained) <= 0


def has_failed(result: Result, setup: Setup) -> bool:
    return result["diverged"] or is_dead(result, setup)


def _checks(result: Result, setup: Setup) -> dict[int, Merit]:
    scores, losses = (result["curves"][f"validation_{name}"] for name in (setup.metric, "loss"))
    found, loss = (dict(zip(c["steps"], c["values"], strict=True)) for c in (scores, losses))
    tested = result["curves"][f"test_{setup.metric}"]["steps"]
    return {step: Merit(setup.sign * found[step], loss[step]) for step in found if step in tested}


def overlap_warning(setup: Setup) -> str:
    share = f"{setup.overlap:.0%}" if setup.overlap >= 0.01 else "Under 1%"
    text = f"{share} of the test examples are also in the training data, which flatters the scores."
    return text if setup.overlap else ""


def duration(seconds: float) -> str:
    units = {"days": 86_400, "hours": 3_600, "minutes": 60}
    unit = next((name for name, size in units.items() if seconds >= 2 * size), "s")
    return f"{seconds / units.get(unit, 1):.{1 if seconds < 10 else 0}f} {unit}"
