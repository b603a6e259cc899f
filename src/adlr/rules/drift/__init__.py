"""The default rule: raise the rate while the gradient agrees with the steps behind it.

docs/rules.md states it in full and says what each part is for.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from adlr.directions import Direction, History
from adlr.rules import Measurement, Run
from adlr.rules.drift import admission, chase, heads, size, steering, surge
from adlr.rules.drift.sample import SAMPLE, SHAPE, Sample, new_past
from adlr.rules.drift.state import DriftState, catch_up, decay_share, pull, usual_step
from adlr.schedule import Clock
from adlr.tensors.buckets import Bucket, Buffers
from adlr.tensors.kernels import scale
from adlr.tensors.matrices import is_vocabulary
from adlr.tensors.scalars import Flag, Scalar, minimum, where
from adlr.tensors.shards import is_flat_shard

SPARSEST = 17  # steps between measurements, in the end; a prime, so as not to beat with epochs
THINNING = 25  # steps after which that interval grows by one
# A vocabulary's steps can be far longer or rarer than the others, so they count only if alone.
VOCABULARY_WEIGHT = 1e-12
DESCRIPTIONS = {
    "fresh": "Weights taken as fresh",
    "trained": "Weights taken as trained",
    "adapters": "Weights taken as low-rank adapters",
    "tables": "Weights taken as fresh embedding tables",
    **dict.fromkeys(heads.LEADERS, "Weights taken as a head with far to go"),
}


@dataclass(frozen=True)
class Drift:
    pretrained: bool | None = None

    name: ClassVar[str] = "drift"
    parts: ClassVar[tuple[str, ...]] = admission.PARTS
    split_from: ClassVar[dict[str, str]] = {"tables": "fresh"}
    leaders: ClassVar[dict[str, str]] = heads.LEADERS
    State: ClassVar[Any] = DriftState
    sums: ClassVar[int] = 13
    holds_next_rate: ClassVar[bool] = False
    starts_at_lr: ClassVar[bool] = False
    buffer_names: ClassVar[tuple[str, ...]] = (SAMPLE, SHAPE)
    sampled: ClassVar[tuple[str, ...]] = (SAMPLE, SHAPE)

    def __post_init__(self) -> None:
        if not (self.pretrained is None or isinstance(self.pretrained, bool)):
            raise ValueError(f"pretrained must be True, False or None, not {self.pretrained!r}")

    def start(self, first_lr: float) -> DriftState:
        return DriftState()

    def handed(self, rate: float) -> DriftState:
        return DriftState(rate, rate, peak_factor=1.0)

    def buffers(self, param: Tensor, weights: int) -> Buffers:
        if is_flat_shard(param) and self.pretrained is None:
            raise ValueError(
                "FSDP1 flattens the matrices that show whether a model is trained: "
                "pass pretrained=True or pretrained=False, or use FSDP2"
            )
        shape = torch.empty((0, *param.shape), device=param.device)
        return {SAMPLE: new_past(param, weights), SHAPE: shape}

    def admit(
        self,
        members: dict[Tensor, int | None],
        frozen: list[Tensor],
        states: list[DriftState],
        orthogonal: set[Tensor],
        adapting: bool,
        shard_group: dist.ProcessGroup | None,
    ) -> tuple[list[int], list[DriftState]]:
        return admission.admit(
            members, frozen, states, orthogonal, self.pretrained, adapting, shard_group
        )

    def due(self, step: Scalar, states: dict[str, DriftState], direction: Direction) -> Flag:
        """A head that leaves late is measured as often as a new part, or it would grow slowly."""
        youngest = step
        for name in [name for name in states if name in heads.LEADERS]:
            head, leader = states[name], states[heads.LEADERS[name]]
            unhurried = self.follows(head, leader) | (leader.warmed < 1)  # or it would overshoot
            youngest = minimum(youngest, where(unhurried, step, head.age + 1))
        # Two steps in a row show the length of one, if that is not known.
        in_a_row = 1 if direction.step_size_is_known else 2
        return step % minimum(SPARSEST, 1 + youngest // THINNING) < in_a_row

    def measure(self, bucket: Bucket, share: Scalar, direction: Direction) -> list[Measurement]:
        known = direction.step_size_is_known
        kinds = [bucket] if known else bucket.split(lambda param, _: is_vocabulary(param))
        return [_measure(alike, share, direction) for alike in kinds]

    def pace(self, state: DriftState, squared_gradient: Scalar, run: Run) -> DriftState:
        return steering.pace(state, squared_gradient, run)

    def advance(self, state: DriftState, sums: list[Scalar], run: Run) -> DriftState:
        return steering.advance(state, sums, run)

    def rate(self, state: DriftState, clock: Clock) -> Scalar:
        return state.rate * catch_up(state, clock)

    def momentum_share(self, state: DriftState, run: Run) -> Scalar:
        return chase.momentum_share(state, run)

    def decay_share(self, state: DriftState) -> Scalar:
        return decay_share(state)

    def history(self, state: DriftState) -> History:
        return surge.history(state)

    def follows(self, state: DriftState, leader: DriftState) -> Flag:
        return where(size.is_apart(state), 1.0, leader.heads_are_far) == 0

    def describe(self, part: str, state: DriftState, clock: Clock) -> tuple[str, str]:
        signal = f"the signal is {state.signal:.2f} for a target of {state.target:.2f}"
        if state.leap > usual_step(state):
            why = "it is leaping, as a linear regression does while its slope goes on"
        elif state.warmed < 1:
            why = "it is warming up"
        elif state.relative_rate >= state.relative_ceiling:
            why = f"it is at its ceiling, {state.ceiling:.2g} before decay, and {signal}"
        elif state.relative_rate <= state.relative_floor:
            why = f"it is at its floor, and {signal}"
        else:
            way = "raises" if state.signal > state.target else "lowers"
            why = f"{signal}, which {way} it. Before decay it is {state.rate:.2g}"
            why += f", under a ceiling of {state.ceiling:.2g}"
        if state.chase > 0.01:
            why += f". A chase, as in a GAN, has cut its momentum by at least {state.chase:.0%}"
        if state.surges:
            why += f". Surges of its gradient, as from a corrupt label: {state.surges:,.0f}"
            why += f", the last {state.age:,.0f} steps ago"
        return DESCRIPTIONS[part], why


def _measure(bucket: Bucket, share: Scalar, direction: Direction) -> Measurement:
    sample = Sample(bucket)
    w, g, past = sample.weights, sample.gradients, sample.past
    behind, moved, turned = past.anchor - w, w - past.weights, g - past.gradients
    live = torch.ne(g, 0, out=torch.empty_like(g))
    if l2 := direction.l2(bucket.group):
        g, turned = g.add(w, alpha=l2), turned.add_(moved, alpha=l2)
    counts = past.multiplicity.clamp(min=0)
    weighted_behind, weighted_moved, count = counts * behind, counts * moved, counts.sum()
    scale([count], share**2)  # the distances hold the share already
    squares, gauged = weighted_moved @ moved, count
    if not direction.step_size_is_known:  # dead units would make the steps look short
        importance = live * (VOCABULARY_WEIGHT if is_vocabulary(bucket.params[0]) else 1.0)
        squares, gauged = weighted_moved @ (importance * moved), importance @ counts * share**2
    sums = [
        weighted_behind @ g,
        weighted_moved @ g,
        weighted_moved @ turned,
        weighted_behind @ behind,
        squares,
        gauged,
        count,
    ]
    steepness = g.square()
    sums += [steepness @ weighted_behind.abs(), steepness @ counts * share]
    sums += [past.fraction @ live, past.fraction.sum()]
    spans = sample.spans([bucket.parts[param] >= heads.FIRST for param in bucket.params])
    nothing = count.new_zeros(())
    for way in (weighted_behind, weighted_moved):
        sums.append(sum([way[span] @ g[span] for span in spans], nothing))

    def remember(state: DriftState, valid: Flag) -> None:
        sample.remember(pull(state), valid)

    return Measurement(torch.stack(sums), None, remember)
