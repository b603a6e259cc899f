"""A task, packed so that each run gets a copy that nothing has touched, on any machine."""

import mmap
import pickle
from copy import deepcopy
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Any, Self

import cloudpickle
import numpy as np
import torch
from torch import nn

from adlr.lab.errors import InputError
from adlr.lab.task import Task
from adlr.lab.tasks.objective import Convention
from adlr.lab.tasks.splits import Columns, Split


@dataclass(frozen=True)
class Job:
    code: bytes  # the task and its datasets, which may count or cache in closures and globals
    columns: dict[str, Columns]  # these are only read, so runs share them
    convention: Convention

    @classmethod
    def of(cls, task: Task, splits: dict[str, Split]) -> Self:
        columns = {name: split for name, split in splits.items() if isinstance(split, Columns)}
        others = {name: split for name, split in splits.items() if name not in columns}
        try:
            bare = replace(task, train=None, test=None, validation=None)
            _Pickler(file := BytesIO()).dump((bare, others))
        except (pickle.PickleError, RuntimeError, TypeError) as error:
            raise InputError(
                f"each run gets a copy of the task, but {error}: "
                "make that object inside the function that uses it"
            ) from error
        return cls(file.getvalue(), columns, Convention())

    def open(self) -> tuple[Task, dict[str, Split]]:
        task, others = pickle.loads(self.code)
        return task, self.columns | others


@torch.no_grad()  # a weight that is computed from others can be copied only so
def new_model(task: Task) -> nn.Module:
    """A copy, since a builder may reuse pretrained tensors that training would change."""
    return deepcopy(task.model())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends an array that is mapped from a file by its place there, and not by its content."""

    def reducer_override(self, thing: Any) -> object:
        if not (isinstance(thing, np.memmap) and thing.filename):
            return super().reducer_override(thing)
        whole: Any = thing
        while not isinstance(whole.base, mmap.mmap):
            whole = whole.base
        start = whole.offset + thing.ctypes.data - whole.ctypes.data
        return _mapped, (thing.filename, thing.shape, thing.dtype, start, thing.strides)


def _mapped(file: str, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(file, mode="r"), start, strides)
