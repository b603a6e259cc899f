"""Which way the weights move. A direction knows nothing of how its rate was found."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from torch.optim.optimizer import StateDict

from adlr.tensors import rounding
from adlr.tensors.buckets import Bucket, Buffers, Group
from adlr.tensors.kernels import scale
from adlr.tensors.scalars import Flag, Scalar

# The buffers that remember gradients, with their powers of the gradient.
MOMENTS = {"momentum_buffer": 1, "exp_avg": 1, "exp_avg_sq": 2, "max_exp_avg_sq": 2}


class Move(NamedTuple):
    """What a rule asks of one bucket at one step."""

    bucket: Bucket
    lr: Scalar
    momentum_share: Scalar = 1.0  # a factor on the momentum; SGD, whose unit it is, ignores it
    decay_share: Scalar = 1.0  # a factor on a decoupled weight decay

    @property
    def weight_decay(self) -> Scalar:
        decay = float(self.bucket.group["weight_decay"])
        return decay and decay * self.decay_share


class History(NamedTuple):
    """What a rule leaves of a part's past gradients, as factors from 0 to 1."""

    size: Scalar = 1.0
    steps: Scalar = 1.0  # their number, by which Adam corrects its bias


class Direction:
    step_size: float | None = 1.0  # per unit of rate, at most; None if it follows the gradient's
    step_size_is_known = True  # or else the rule must measure it
    takes_sparse = False

    @property
    def adam_like(self) -> bool:
        """Whether it is Adam's or Muon's, whose momentum and moments are known."""
        return self.step_size is not None and self.step_size_is_known

    def can_mask(self) -> bool:
        """Whether a step can be made void on the device, with no read by the host."""
        return True

    def orthogonalises(self, param: Tensor, group: Group) -> bool:
        """Whether a step moves this matrix as far along each of its singular vectors."""
        return False

    def buffers(self, param: Tensor, group: Group, old: Buffers) -> Buffers:
        """A parameter's state before its first step, of the same kind as any that it has."""
        return {}

    def l2(self, group: Group) -> float:
        """The multiple of the weights that this direction adds to the gradient."""
        return 0.0

    def momentum(self, group: Group) -> float:
        """How much of a gradient is left to act after each step."""
        raise NotImplementedError

    def memory(self, group: Group) -> float:
        """How much farther the weights drift in the long run than the momentum shows."""
        return 1.0

    def scale_history(self, bucket: Bucket, history: History) -> None:
        shares = {name: history.size**power for name, power in MOMENTS.items()}
        for name, share in (shares | {"step": history.steps}).items():
            if bucket.states[0].get(name) is not None:
                scale(bucket.buffers(name), share)

    def apply(self, moves: list[Move], valid: Flag) -> None:
        """Moves each bucket at its rate. It changes nothing if `valid` is a false tensor."""
        for move in moves:
            for chunk in self.chunks(move.bucket):
                self.update(move._replace(bucket=chunk), valid)
                if rounding.is_compensated(chunk):
                    rounding.carry(chunk.local(chunk.params), rounding.targets(chunk))

    def chunks(self, bucket: Bucket) -> Iterable[Bucket]:
        """What `update` takes at a time."""
        return bucket.chunks() if rounding.is_compensated(bucket) else [bucket]

    def update(self, move: Move, valid: Flag) -> None:
        """Adds one bucket's step to its `rounding.targets`."""
        raise NotImplementedError

    def stand_still(self, buckets: list[Bucket], lr: Scalar) -> None:
        """Is called in place of `apply` when no step is taken."""

    def mode(self) -> str | None:
        """`"train"` or `"eval"`, if the weights depend on a mode, as Schedule-Free's do."""
        return None

    def switch(self, mode: str) -> None:
        """Changes that mode, if there is one."""

    def save(self, saved: StateDict) -> None:
        """Adds to a saved state what is not among the buffers."""

    def load(self, saved: StateDict) -> None:
        """Takes from a saved state what is not among the buffers."""
