"""Which way the weights move. A direction knows nothing of how its rate was found."""

from typing import Protocol

from torch import Tensor

from adlr.batches import Batch, Buffers, Group
from adlr.scalars import Flag, Scalar


class Direction(Protocol):
    step_size: float | None  # per unit of rate, at most; None if it follows the gradient's

    def buffers(self, param: Tensor, group: Group) -> Buffers:
        """A parameter's state before its first step."""

    def l2(self, group: Group) -> float:
        """The multiple of the weights that this direction adds to the gradient."""

    def momentum(self, group: Group) -> float:
        """How much of a gradient is left to act after each step."""

    def update(self, batch: Batch, lr: Scalar, valid: Flag) -> None:
        """Takes the step. It changes nothing if `valid` is a false tensor."""
