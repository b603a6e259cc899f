"""A run's saved state, with a record of its next step by which to tell that nothing is missing.

A task may keep state where no checkpoint reaches it, as in a counter inside its loss. A run that
went on without that would be silently wrong, so it must first repeat the recorded step.
"""

import hashlib
import json
import math
import pickle
import weakref
from io import BytesIO
from typing import Any, NamedTuple
from zipfile import ZipFile

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from adlr.lab.results import require_format

RECORD = "archive/next_step.json"  # beside torch's own files in its archive
TOLERANCE = {"float32": 1e-4, "bfloat16": 1e-2}  # of a loss, between two kinds of processor
TORCHS_OWN = vars(nn.Module()).keys()


class NextStep(NamedTuple):
    code: str
    device: str
    loss: float
    numbers: str | None

    def repeats(self, recorded: NextStep, precision: str) -> bool:
        close = math.isclose(self.loss, recorded.loss, rel_tol=TOLERANCE[precision])
        counted_alike = self.numbers is not None and self.numbers == recorded.numbers
        return counted_alike and (close or self.device != recorded.device)


def pack(state: dict[str, Any]) -> BytesIO:
    torch.save(state, file := BytesIO())
    return file


def seal(file: BytesIO, next_step: NextStep) -> bytes:
    with ZipFile(file, "a") as archive:
        archive.writestr(RECORD, json.dumps(next_step))
    return file.getvalue()


def unpack(checkpoint: bytes) -> tuple[dict[str, Any], NextStep | None]:
    """Format 1 has no record."""
    state = torch.load(BytesIO(checkpoint), map_location="cpu", weights_only=True)
    require_format("a checkpoint", state["format"])
    with ZipFile(BytesIO(checkpoint)) as archive:
        found = RECORD in archive.namelist()
        return state, NextStep(*json.loads(archive.read(RECORD))) if found else None


def integers_in(model: nn.Module, *functions: object) -> str | None:
    """A digest of the counters in a model's attributes, and in closures and globals."""
    layers = [
        [type_before_parametrizations(layer)]
        + [value for key, value in vars(layer).items() if key not in TORCHS_OWN]
        for layer in model.modules()
    ]
    collector = _Collector(BytesIO())
    collector.found = []
    try:
        collector.dump([layers, functions])
    except pickle.PickleError, RuntimeError, TypeError:
        return None
    return hashlib.sha256(repr(sorted(collector.found)).encode()).hexdigest()


class _Collector(cloudpickle.Pickler):  # type: ignore[misc]
    found: list[int]

    def persistent_id(self, thing: object) -> bytes | None:
        if type(thing) is int:
            self.found.append(thing)
        return b"" if isinstance(thing, Tensor | weakref.ref) else None
