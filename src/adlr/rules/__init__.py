"""How the rate moves. A rule takes sums over the model, and is a pure function of them."""

from typing import Any, ClassVar, Protocol

from torch import Tensor

from adlr.batches import Batch, Buffers
from adlr.directions import Direction
from adlr.scalars import Flag, Scalar
from adlr.schedule import Clock


class Rule(Protocol):
    """A rule is a frozen dataclass of its options."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    name: ClassVar[str]
    # A named tuple of numbers, `rate` and `signal` among them, saved in the order of its fields.
    State: ClassVar[Any]
    sums: ClassVar[int]  # how many numbers `measure` returns
    lags: ClassVar[bool]  # whether a step's gradient moves the rate only after that step

    def start(self, first_lr: float) -> Any:
        """The state before the first step."""

    def buffers(self, param: Tensor, large: bool) -> Buffers:
        """What the rule keeps for one parameter of a small or a large model."""

    def due(self, step: Scalar) -> Flag:
        """Whether this step is measured."""

    def measure(self, batch: Batch, share: Scalar, direction: Direction) -> Tensor:
        """Sums over a batch that moves at `share` of the fastest rate. It changes nothing."""

    def advance(self, state: Any, sums: list[Scalar], clock: Clock, length: Scalar) -> Any:
        """The next state, from the sums over the whole model, in a run of about `length` steps."""

    def remember(self, batch: Batch, state: Any, direction: Direction, valid: Flag) -> None:
        """Updates the buffers, after `advance` and before the weights move."""

    def rate(self, state: Any, clock: Clock) -> Scalar:
        """The fastest group's rate before any decay."""
