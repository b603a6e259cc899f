"""The multiplier on the rule's rate: built-in annealing, or what a scheduler does to `lr`."""

from typing import NamedTuple

from adlr.scalars import Scalar, maximum, minimum, ratio, where

HOLD = 0.25  # the part of `total_steps` before the annealing starts
OVERTIME = 0.05  # the multiplier past `total_steps`
OPEN_END = (1_000, 10)  # with no sign of an end, a run lasts 1,000 steps or 10 times its age
ROUNDING = 1e-6  # chained schedulers miss their own peak by a few last digits


class Clock(NamedTuple):
    """Where the run stands."""

    first_lr: Scalar  # the largest `lr` at construction, n0
    step: Scalar = 0.0
    peak_lr: Scalar = 0.0  # the largest `lr` at any step
    annealing: Scalar = 1.0
    scheduled: Scalar = 0.0  # 1 once a scheduler has lowered `lr`
    factor: Scalar = 1.0  # the decay, ours or the scheduler's, from 1 to 0
    skipped: Scalar = 0.0  # steps with a gradient that was not finite,
    streak: Scalar = 0.0  # and how many of them came since the last step that was taken

    @property
    def warmth(self) -> Scalar:
        """How far a warm-up has come: 1 when `lr` has reached n0."""
        return self.peak_lr / self.first_lr


def tick(clock: Clock, lr: Scalar, total_steps: int | None) -> Clock:
    """The clock of the next step, whose fastest group has this `lr`."""
    step = clock.step + 1
    peak_lr = maximum(clock.peak_lr, lr)
    outside = ratio(lr, peak_lr)
    scheduled = where((outside > 0) & (outside < 1 - ROUNDING), 1.0, clock.scheduled)
    # Once a scheduler decays, ours stops where it is: the two never multiply, and neither
    # does the hand-over raise the rate.
    annealing = where(scheduled > 0, clock.annealing, _annealing(step, total_steps))
    factor = minimum(annealing, outside)
    return Clock(clock.first_lr, step, peak_lr, annealing, scheduled, factor, clock.skipped)


def run_length(clock: Clock, total_steps: int | None) -> Scalar:
    """`total_steps`, or else a guess, which is exact for a short linear decay."""
    if total_steps is not None:
        return total_steps
    open_ended = maximum(OPEN_END[0], OPEN_END[1] * clock.step)
    decayed = 1 - clock.factor
    return where(decayed * open_ended > clock.step, ratio(clock.step, decayed), open_ended)


def _annealing(step: Scalar, total_steps: int | None) -> Scalar:
    if total_steps is None:
        return 1.0
    left = (total_steps + 1 - step) / ((1 - HOLD) * total_steps)
    return where(step > total_steps, OVERTIME, minimum(1.0, left))
