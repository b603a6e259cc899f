"""What a finished run leaves behind."""

import math
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from adlr.lab.errors import InputError
from adlr.lab.settings import Run, Setup

FORMAT = 2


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
    untrained: NotRequired[float | None]  # the test score that takes no training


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
    step = max(_checks(result, setup))[-1] if best and setup.validation else curve["steps"][-1]
    return curve["values"][curve["steps"].index(step)]


def merit(result: Result, setup: Setup) -> tuple[float, float]:
    """How good the best validation check was. Its loss breaks ties."""
    return (-math.inf, 0.0) if result["diverged"] else max(_checks(result, setup))[:2]


def is_dead(result: Result, setup: Setup) -> bool:
    """Whether the run ended no better than a model that has learnt nothing."""
    last, untrained = score(result, setup, f"test_{setup.metric}"), result.get("untrained")
    return last is not None and untrained is not None and setup.sign * (last - untrained) <= 0


def has_failed(result: Result, setup: Setup) -> bool:
    return result["diverged"] or is_dead(result, setup)


def _checks(result: Result, setup: Setup) -> list[tuple[float, float, int]]:
    scores, losses = (result["curves"][f"validation_{name}"] for name in (setup.metric, "loss"))
    rows = zip(scores["values"], losses["values"], scores["steps"], strict=True)
    return [(setup.sign * value, -loss, step) for value, loss, step in rows]


def overlap_warning(setup: Setup) -> str:
    share = f"{setup.overlap:.0%}" if setup.overlap >= 0.01 else "Under 1%"
    text = f"{share} of the test examples are also in the training data, which flatters the scores."
    return text if setup.overlap else ""


def duration(seconds: float) -> str:
    units = {"days": 86_400, "hours": 3_600, "minutes": 60}
    unit = next((name for name, size in units.items() if seconds >= 2 * size), "s")
    return f"{seconds / units.get(unit, 1):.{1 if seconds < 10 else 0}f} {unit}"
