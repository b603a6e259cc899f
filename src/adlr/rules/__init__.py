"""How the rate moves. A rule takes sums over the model, and is a pure function of them."""

from typing import Any, ClassVar, NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor

from adlr.batches import Batch, Buffers
from adlr.directions import Direction
from adlr.scalars import Flag, Scalar
from adlr.schedule import Clock


class Run(NamedTuple):
    """What a rule is told of the run at each step."""

    clock: Clock
    length: Scalar  # in steps: `total_steps`, or a guess
    adapting: bool
    step_size: float | None  # the direction's
    momentum: float
    l2: float


class Rule(Protocol):
    """A rule is a frozen dataclass of its options."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    name: ClassVar[str]
    parts: ClassVar[tuple[str, ...]]  # the kinds of weights that each have a rate of their own
    State: ClassVar[Any]  # one part's named tuple of numbers, `rate` and `signal` among them
    sums: ClassVar[int]  # how many numbers `measure` returns
    lags: ClassVar[bool]  # whether a step's gradient moves the rate only after that step

    def start(self, first_lr: float) -> Any:
        """A part's state before it has any weights."""

    def buffers(self, param: Tensor, large: bool) -> Buffers:
        """What the rule keeps for one parameter of a small or a large model."""

    def admit(
        self,
        members: dict[Tensor, int | None],
        states: list[Any],
        adapting: bool,
        shard_group: dist.ProcessGroup | None,
    ) -> tuple[list[int], list[Any]]:
        """Gives a part to each parameter that has none. Returns everyone's, and the new states."""

    def due(self, step: Scalar) -> Flag:
        """Whether this step, counted from the last admission, is measured."""

    def measure(self, batch: Batch, share: Scalar, direction: Direction) -> Tensor:
        """Sums over a batch that moves at `share` of its part's rate. It changes nothing."""

    def advance(self, state: Any, sums: list[Scalar], run: Run) -> Any:
        """The state after a measurement, from the sums over the whole part."""

    def remember(self, batch: Batch, state: Any, direction: Direction, valid: Flag) -> None:
        """Updates the buffers, after `advance` and before the weights move."""

    def pace(self, state: Any, squared_gradient: Scalar, run: Run) -> Any:
        """The state for this step, measured or not."""

    def rate(self, state: Any, clock: Clock) -> Scalar:
        """The part's rate in the fastest group, before any decay."""

    def describe(self, part: str, state: Any, clock: Clock) -> tuple[str, str]:
        """For a user: what a part's weights are, and what sets their rate."""


class OneRate:
    """What a rule with one rate for all weights, and a measurement at every step, leaves out."""

    parts: ClassVar[tuple[str, ...]] = ("all",)

    def admit(
        self,
        members: dict[Tensor, int | None],
        states: list[Any],
        adapting: bool,
        shard_group: dist.ProcessGroup | None,
    ) -> tuple[list[int], list[Any]]:
        return [0] * len(members), states

    def due(self, step: Scalar) -> Flag:
        return True

    def pace(self, state: Any, squared_gradient: Scalar, run: Run) -> Any:
        return state

    def describe(self, part: str, state: Any, clock: Clock) -> tuple[str, str]:
        return "All weights", f"the agreement of gradients, now {state.signal:.2g}, moves it"
