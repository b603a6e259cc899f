"""What is trained: a model, its data and its loss."""

import hashlib
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adlr.lab.errors import InputError


class Split(NamedTuple):
    inputs: Tensor
    targets: Tensor

    def rows(self, chosen: Tensor) -> Split:
        return Split(self.inputs[chosen], self.targets[chosen])


@dataclass(frozen=True)
class Task:
    """What the function behind `--task` returns.

    Args:
        model: builds a new model. It is called under each run's seed, and again on every resume.
        train, test: inputs and targets, with one example in each row.
        loss: the mean loss of a batch, from the model's outputs and the targets.
        validation: by default `--validation` cuts it from `train`.
    """

    model: Callable[[], nn.Module]
    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    validation: tuple[Tensor, Tensor] | None = None

    def __post_init__(self) -> None:
        for name, split in self.splits().items():
            paired = isinstance(split, tuple | list) and len(split) == 2
            if not (paired and all(isinstance(part, Tensor) and part.ndim for part in split)):
                raise InputError(f"a Task's {name} must be two tensors: (inputs, targets)")
            if not len(split[0]) == len(split[1]) > 0:
                raise InputError(f"{name} has {len(split[0])} inputs and {len(split[1])} targets")

    def fresh(self) -> Task:
        """The task as no run has touched it."""
        return self

    def new_model(self) -> nn.Module:
        """A copy, since a builder may reuse pretrained tensors that training would change."""
        with torch.no_grad():  # a weight that is computed from others can be copied only so
            return deepcopy(self.model())

    def splits(self) -> dict[str, tuple[Tensor, Tensor]]:
        always = {"train": self.train, "test": self.test}
        return always if self.validation is None else always | {"validation": self.validation}


def hold_out(split: Split, fraction: float) -> tuple[Split, Split | None]:
    """The rest, and a random part that is the same for every seed and optimizer."""
    if not fraction:
        return split, None
    count = len(split.targets)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    held = max(1, round(fraction * count))
    return split.rows(order[held:]), split.rows(order[:held])


def fingerprint(tensors: Iterable[Tensor], context: Iterable[str]) -> str:
    """Names the content, so that results follow the data wherever its files lie."""
    digest = hashlib.sha256(repr(list(context)).encode())
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
