"""The default rule: raise the rate while the gradient agrees with the steps behind it.

docs/rules.md states it in ten lines and says what each part is for.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from adlr.batches import Batch, Buffers, zeros
from adlr.directions import Direction
from adlr.kernels import blend
from adlr.reductions import flatten
from adlr.rules import Moment
from adlr.sample import samples, thin
from adlr.scalars import Flag, Scalar, exp, lerp, log, maximum, minimum, ratio, sqrt, where
from adlr.schedule import Clock

START = 1e-3  # the first step, over the size of the weights
SMALLEST_SIZE = 0.01  # tinier weights say nothing of how far they must go
WALK = 8.0  # how many sizes a random walk at the ceiling covers in the whole run
OPEN_END = 1_000  # without `total_steps`, the run is taken to last this long, or twice its age
TRAIL = 5.0  # the anchor trails the weights by about a fifth of the run so far
SMOOTHING = 0.15
SLACK = (0.08, 0.6)  # the disagreement to put up with, and how much more at the ceiling
GAIN = 0.25
PATIENCE = 20.0  # steps of disagreement after which the gain has fallen to an eighth
AGEING = 0.1  # what a step of agreement counts toward that
CLIMB = (0.05, 40.0, 0.3)  # the fastest growth per step is 40 / steps, kept within these
SPARSEST = 17  # steps between measurements, in the end; a prime, so as not to beat with epochs
THINNING = 25  # steps after which that interval grows by one


class DriftState(NamedTuple):
    rate: Scalar = 0.0
    signal: Scalar = 0.0  # above 0 while the weights travel; -1 when they only jitter
    ceiling: Scalar = 0.0
    size: Scalar = 0.0  # of a typical weight
    agreement: Scalar = 0.0  # running means of 2 <g, anchor - w>,
    jitter: Scalar = 0.0  # of rate <g, Pg>,
    power: Scalar = 0.0  # and of the mean square of Pg
    age: Scalar = 0.0
    count: Scalar = 0.0  # measurements so far
    last_step: Scalar = 0.0
    pull: Scalar = 0.0  # of the weights on the anchor, at the last measurement


@dataclass(frozen=True)
class Drift:
    name: ClassVar[str] = "drift"
    State: ClassVar[Any] = DriftState
    sums: ClassVar[int] = 6
    lags: ClassVar[bool] = False

    def start(self, first_lr: float) -> DriftState:
        return DriftState()

    def buffers(self, param: Tensor, large: bool) -> Buffers:
        sampled = thin(param) if large else param
        return {"anchor": zeros(sampled).copy_(sampled)}

    def due(self, step: Scalar) -> Flag:
        return step % minimum(SPARSEST, 1 + step // THINNING) == 0

    def measure(self, batch: Batch, share: Scalar, direction: Direction) -> Tensor:
        rows = []
        for sample in samples(batch):
            w, g = sample.flat(sample.batch.params), sample.flat(sample.batch.grads)
            if l2 := direction.l2(batch.group):
                g = g.add(w, alpha=l2)
            moved = direction.precondition(g, sample)
            behind = flatten(sample.batch.buffers("anchor")) - w
            logs, nonzero = w.abs().log_().nan_to_num_(neginf=0.0), w.sign().abs_()
            count = w.new_full((), len(w))
            sums = g @ behind, g @ moved, moved @ moved, count, logs.sum(), nonzero.sum()
            rows.append(torch.stack(sums) * sample.stride)
        total = torch.stack(rows).sum(0)
        return torch.cat([total[:1], total[1:] * share])  # the distance holds the share already

    def advance(self, state: DriftState, sums: list[Scalar], moment: Moment) -> DriftState:
        along, reach, squares, weights, logs, nonzero = sums
        clock, first = moment.clock, state.count == 0
        steps = minimum(clock.step - state.last_step, 2 * SPARSEST)
        length = moment.total_steps or maximum(OPEN_END, 2 * clock.step)
        warmth = minimum(1.0, clock.warmth)

        smoothing = maximum(1 / (state.count + 1), SMOOTHING)
        agreement = lerp(state.agreement, where(first, 0.0, 2 * along), smoothing)
        jitter = lerp(state.jitter, clock.applied * reach, smoothing)
        power = lerp(state.power, ratio(squares, weights), smoothing)
        signal = ratio(agreement, jitter)

        # Growth by travel counts; growth by jitter would feed on itself.
        size_now = where(nonzero > 0, exp(ratio(logs, nonzero)), 0.0)
        size = where(first | (signal > 0), size_now, 0.0)
        size = maximum(maximum(state.size, size), SMALLEST_SIZE)
        unit = ratio(warmth * size, sqrt(power))
        ceiling = WALK * unit / sqrt(length)
        rate = where(first, START * unit, state.rate)
        height = maximum(ratio(rate, ceiling), 1e-30)

        slack = SLACK[0] + SLACK[1] * minimum(height, 1.0)
        room = maximum(-1.0, (signal + slack) / sqrt(slack))
        age = state.age + steps * warmth * where(room < 0, 1.0, AGEING)
        gain = GAIN / (1 + age / PATIENCE) ** 3
        climb = minimum(maximum(CLIMB[0], CLIMB[1] / length), CLIMB[2])
        growth = steps * clock.factor * minimum(climb, gain * room)
        # A gradient spike dents the ceiling for a while; it must not drag the rate down for good.
        headroom = -log(height) * where(height > 1, minimum(1.0, steps * gain), 1.0)
        rate = rate * exp(minimum(growth, headroom))

        pull = where(first, 1.0, TRAIL * steps / (clock.step + TRAIL * steps))
        count = state.count + where(squares > 0, 1.0, 0.0)  # nothing moves at the foot of a warm-up
        return DriftState(
            rate, signal, ceiling, size, agreement, jitter, power, age, count, clock.step, pull
        )

    def remember(self, batch: Batch, state: DriftState, direction: Direction, valid: Flag) -> None:
        for sample in samples(batch):
            weights = sample.views(sample.batch.params)
            blend(sample.batch.buffers("anchor"), weights, where(valid, state.pull, 0.0))

    def rate(self, state: DriftState, clock: Clock) -> Scalar:
        return minimum(state.rate, state.ceiling)
