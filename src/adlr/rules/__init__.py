"""How the rate moves. A rule takes sums over the model, and is a pure function of them."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor

from adlr.directions import Direction, History
from adlr.schedule import Clock, applied_rate
from adlr.tensors.buckets import Bucket, Buffers
from adlr.tensors.scalars import Flag, Scalar


class Run(NamedTuple):
    """What a rule is told of the run at each step."""

    clock: Clock
    length: Scalar  # in steps: `total_steps`, or a guess
    adapting: bool
    validated: bool  # whether `validate` keeps the best weights
    min_lr: float
    max_lr: float
    # The direction's.
    step_size: float | None
    step_size_is_known: bool
    adam_like: bool
    momentum: float
    memory: float
    l2: float
    weight_decay: float  # the largest of any group, whether L2 or decoupled

    def applied(self, rate: Scalar) -> Scalar:
        return applied_rate(rate, self.clock, self.min_lr, self.max_lr)


class Measurement(NamedTuple):
    """A rule's sums over some parameters."""

    sums: Tensor
    split_as: Tensor | None  # the parameter whose shards they are over, unless they are over all
    # Updates the rule's buffers before the weights move, given the paced state, if the flag holds.
    remember: Callable[[Any, Flag], None]


class Rule(Protocol):
    """A rule is a frozen dataclass of its options.

    A measurement moves the rate only after its step, so that no step need wait for a GPU's sums.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    name: ClassVar[str]
    parts: ClassVar[tuple[str, ...]]  # the kinds of weights that each have a rate of their own
    split_from: ClassVar[dict[str, str]]  # a part whose lower `lr` than this other's still slows it
    leaders: ClassVar[dict[str, str]]  # a part that is one with this other while it `follows`
    State: ClassVar[Any]  # one part's named tuple of numbers, `rate` and `signal` among them
    sums: ClassVar[int]  # how many numbers `measure` returns
    holds_next_rate: ClassVar[bool]  # between steps, or else the last one
    starts_at_lr: ClassVar[bool]  # or else only ratios of `lr` matter
    buffer_names: ClassVar[tuple[str, ...]]
    sampled: ClassVar[tuple[str, ...]]  # those of them that may hold only some of the weights

    def start(self, first_lr: float) -> Any:
        """A part's state before it has any weights."""

    def handed(self, rate: float) -> Any:
        """A part's state that goes on at the rate of a run under another rule, or under none."""

    def buffers(self, param: Tensor, weights: int) -> Buffers:
        """What the rule keeps for one parameter of a model with this many weights."""

    def admit(
        self,
        members: dict[Tensor, int | None],
        frozen: list[Tensor],
        states: list[Any],
        orthogonal: set[Tensor],
        adapting: bool,
        shard_group: dist.ProcessGroup | None,
    ) -> tuple[list[int], list[Any]]:
        """Gives a part to each parameter that has none. Returns everyone's, and the new states.

        `frozen` has the shapes of the model's other known parameters, and `orthogonal` the matrices
        that take orthogonal steps.
        """

    def due(self, step: Scalar, states: dict[str, Any], direction: Direction) -> Flag:
        """Whether this step, counted from the last admission, is measured."""

    def measure(self, bucket: Bucket, share: Scalar, direction: Direction) -> list[Measurement]:
        """For a bucket that moves at `share` of its part's rate. It changes nothing."""

    def pace(self, state: Any, squared_gradient: Scalar, run: Run) -> Any:
        """The state for this step, measured or not."""

    def advance(self, state: Any, sums: list[Scalar], run: Run) -> Any:
        """The state after a step that was measured, from the sums over the whole part."""

    def rate(self, state: Any, clock: Clock) -> Scalar:
        """The part's rate in the fastest group, before any decay."""

    def momentum_share(self, state: Any, run: Run) -> Scalar:
        """How much of its momentum the part keeps, from 0 to 1."""

    def decay_share(self, state: Any) -> Scalar:
        """The share of its rate at which a part that has a leader takes its weight decay."""

    def history(self, state: Any) -> History:
        """What the past gradients of a part count for from this step on."""

    def follows(self, state: Any, leader: Any) -> Flag:
        """Whether a part counts and moves as its leader's own weights do, while its state rests."""

    def describe(self, part: str, state: Any, clock: Clock) -> tuple[str, str]:
        """For a user: what a part's weights are, and what sets their rate."""


class OneRate:
    """What a rule with one rate for all weights, and a measurement at every step, leaves out."""

    parts: ClassVar[tuple[str, ...]] = ("all",)
    split_from: ClassVar[dict[str, str]] = {}
    leaders: ClassVar[dict[str, str]] = {}
    holds_next_rate: ClassVar[bool] = True
    starts_at_lr: ClassVar[bool] = True
    sampled: ClassVar[tuple[str, ...]] = ()
    State: ClassVar[Any]

    def start(self, first_lr: float) -> Any:
        return self.State(first_lr)

    def handed(self, rate: float) -> Any:
        return self.State(rate)

    def admit(
        self,
        members: dict[Tensor, int | None],
        frozen: list[Tensor],
        states: list[Any],
        orthogonal: set[Tensor],
        adapting: bool,
        shard_group: dist.ProcessGroup | None,
    ) -> tuple[list[int], list[Any]]:
        return [0] * len(members), states

    def due(self, step: Scalar, states: dict[str, Any], direction: Direction) -> Flag:
        return True

    def pace(self, state: Any, squared_gradient: Scalar, run: Run) -> Any:
        return state

    def momentum_share(self, state: Any, run: Run) -> Scalar:
        return 1.0

    def decay_share(self, state: Any) -> Scalar:
        return 1.0

    def history(self, state: Any) -> History:
        return History()

    def follows(self, state: Any, leader: Any) -> Flag:
        return False

    def describe(self, part: str, state: Any, clock: Clock) -> tuple[str, str]:
        return "All weights", f"the agreement of gradients, now {state.signal:.2g}, moves it"
