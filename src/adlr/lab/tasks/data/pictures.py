"""A labelled picture set, whole in memory."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from adlr.lab.errors import InputError

MEMORY_LIMIT = 4 * 2**30  # bytes of pixels; every worker holds a copy


class Labelled(NamedTuple):
    inputs: Tensor  # uint8, pictures x channels x height x width
    targets: Tensor  # int64


class Pictures(NamedTuple):
    name: str
    classes: tuple[str, ...]
    train: Labelled
    test: Labelled


def require_room(source: Path, shape: Sequence[int]) -> None:
    if (size := math.prod(shape)) > MEMORY_LIMIT:
        raise InputError(
            f"the {shape[0]:,} pictures of {source} would take {size / 2**30:.1f} GiB, and the "
            f"limit is {MEMORY_LIMIT / 2**30:.0f} GiB: use fewer pictures, or a smaller --size"
        )
