"""Argument checks whose errors show the name and the bad value."""

import math
from collections.abc import Collection


def require_range(name: str, value: float, below: float = math.inf) -> None:
    if not 0 <= value < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be at least 0 and {limit}, not {value}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
