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
from adlr.sample import samples, thin
from adlr.scalars import Flag, Scalar, clamp, exp, lerp, log, maximum, minimum, ratio, sqrt, where
from adlr.schedule import Clock

START = 2e-3  # the first step, over the size of the weights
SMALLEST_SIZE = 0.01  # tinier weights say nothing of how far they must go
PRIOR = (4.5, 0.4)  # 4.5 sizes over steps**0.4: at this rate a random walk covers a few sizes
FLOOR = 0.3  # of the highest rate so far
TRAIL = 3.0  # the anchor trails the weights by about a quarter of the run so far
SMOOTHING = 0.15
LEAST_SLACK = 0.04  # the disagreement to put up with at rates far below the prior
SLACK = (0.3, 0.25)  # that at the prior, and how much less for each factor of e above it
GAIN = 0.25
PATIENCE = (20.0, 1 / 40, 150.0)  # the gain fades over a fortieth of the run, kept within these
AGEING = 0.15  # what a step of agreement counts toward it; one of disagreement counts 1
CLIMB = (0.05, 60.0, 0.3)  # the fastest change per step is 60 / steps, kept within these
BRAKE = 2.0  # how much that slows toward the prior
SPARSEST = 17  # steps between measurements, in the end; a prime, so as not to beat with epochs
THINNING = 25  # steps after which that interval grows by one


class DriftState(NamedTuple):
    rate: Scalar = 0.0
    signal: Scalar = 0.0  # above 0 while the weights travel; -1 when they only jitter
    floor: Scalar = 0.0
    ceiling: Scalar = 0.0
    size: Scalar = 0.0  # of a typical weight
    agreement: Scalar = 0.0  # running means of 2 <g, anchor - w>,
    jitter: Scalar = 0.0  # of rate <g, Pg>,
    power: Scalar = 0.0  # and of the mean square of Pg
    age: Scalar = 0.0
    measurements: Scalar = 0.0
    last_step: Scalar = 0.0  # at the last measurement: the step,
    warmth: Scalar = 0.0  # how far a warm-up had come,
    pull: Scalar = 0.0  # and how far the anchor then moved toward the weights


@dataclass(frozen=True)
class Drift:
    headroom: float = 1.5  # the ceiling, over the prior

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

    def advance(
        self, state: DriftState, sums: list[Scalar], clock: Clock, length: Scalar
    ) -> DriftState:
        steps = minimum(clock.step - state.last_step, 2 * SPARSEST)
        observed = _observe(state, sums, clock.applied)
        pull = where(state.measurements == 0, 1.0, TRAIL * steps / (clock.step + TRAIL * steps))
        steered = _steer(observed, clock, steps, length, self.headroom)
        return steered._replace(last_step=clock.step, pull=pull)

    def remember(self, batch: Batch, state: DriftState, direction: Direction, valid: Flag) -> None:
        for sample in samples(batch):
            weights = sample.views(sample.batch.params)
            blend(sample.batch.buffers("anchor"), weights, where(valid, state.pull, 0.0))

    def rate(self, state: DriftState, clock: Clock) -> Scalar:
        return minimum(state.rate, state.ceiling)


def _observe(state: DriftState, sums: list[Scalar], applied: Scalar) -> DriftState:
    along, reach, squares, weights, logs, nonzero = sums
    first = state.measurements == 0
    smoothing = maximum(1 / (state.measurements + 1), SMOOTHING)
    agreement = lerp(state.agreement, where(first, 0.0, 2 * along), smoothing)
    jitter = lerp(state.jitter, applied * reach, smoothing)
    power = lerp(state.power, ratio(squares, weights), smoothing)
    # The size is a geometric mean, which norms' gains and a few huge weights cannot sway. It
    # grows only by travel, since growth by jitter would feed on itself.
    size = where((nonzero > 0) & (first | (agreement > 0)), exp(ratio(logs, nonzero)), 0.0)
    return state._replace(
        signal=ratio(agreement, jitter),
        size=maximum(maximum(state.size, size), SMALLEST_SIZE),
        agreement=agreement,
        jitter=jitter,
        power=power,
        measurements=state.measurements + where(squares > 0, 1.0, 0.0),  # not while every lr is 0
    )


def _steer(
    state: DriftState, clock: Clock, steps: Scalar, length: Scalar, headroom: float
) -> DriftState:
    warmth = minimum(1.0, clock.warmth)
    unit = ratio(state.size, sqrt(state.power))  # the rate at which one gradient moves one size
    prior = PRIOR[0] * unit / length ** PRIOR[1]
    rate = where(state.rate == 0, warmth * START * unit, state.rate)
    height = maximum(ratio(rate, prior), 1e-30)
    # Disagreement at a tiny rate marks weights that are trained already, and gets little slack.
    slack = minimum(LEAST_SLACK + height, SLACK[0] - SLACK[1] * log(height))
    room = maximum(-1.0, (state.signal + slack) / sqrt(maximum(slack, LEAST_SLACK)))

    patience = clamp(PATIENCE[0], PATIENCE[1] * length, PATIENCE[2])
    age = state.age + steps * warmth * where(room < 0, 1.0, AGEING)
    gain = GAIN / (1 + age / patience) ** 3
    # The same limit up and down, or a noisy signal would sink the rate by itself.
    limit = clamp(CLIMB[0], CLIMB[1] / length, CLIMB[2]) / (1 + BRAKE * height)
    growth = exp(steps * clock.factor * clamp(-limit, gain * room, limit))
    # A warm-up lifts the rate only while there is room, so nothing winds up behind it.
    lift = where((room > 0) & (state.rate > 0), ratio(warmth, state.warmth), 1.0)

    ceiling = warmth * headroom * prior
    # Weights that turn back disagree with the steps behind them however small the rate gets.
    floor = maximum(state.floor, FLOOR * minimum(rate, ceiling))
    # A gradient spike dents the ceiling for a while, and must not drag the rate down for good.
    highest = where(rate > ceiling, lerp(rate, ceiling, minimum(1.0, steps * gain)), ceiling)
    rate = minimum(maximum(rate * growth * lift, minimum(floor, rate)), highest)
    return state._replace(rate=rate, floor=floor, ceiling=ceiling, age=age, warmth=warmth)
