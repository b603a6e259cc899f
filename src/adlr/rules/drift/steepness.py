"""What the length of its gradient, step by step, says of a layer that may leap."""

from adlr.rules.drift import tuned
from adlr.rules.drift.state import DriftState
from adlr.tensors.scalars import Flag, lerp, maximum, minimum, ratio, sqrt, where

CLEAR = 1 / tuned.FLOOR  # a signal that noise seldom gives, and targets that jump soon do


def track(state: DriftState) -> DriftState:
    """Takes in the last step's gradient, and ends a leap without waiting for a measurement."""
    if (state.may_leap > 0) is False:
        return state
    last, least, most = state.last_squared_gradient, state.least_steepness, state.early_steepness
    early = state.age <= tuned.EARLY
    least = where(early, where(most == 0, last, minimum(least, last)), least)
    most = where(early, maximum(most, last), most)
    # The more the first gradients varied, the smaller a later one can be by chance.
    vanished = last < tuned.FLOOR**4 * least * ratio(least, most)
    weight = where(state.mean_slope == 0, 1.0, ratio(1.0, state.age))
    state = state._replace(
        least_steepness=least,
        early_steepness=most,
        vanished_at=where(vanished, state.age, state.vanished_at),
        mean_slope=lerp(state.mean_slope, sqrt(last), weight),
        recent_slope=lerp(state.recent_slope, sqrt(last), maximum(weight, 1 / tuned.EARLY)),
    )
    return state._replace(leap=where(is_rising(state), 0.0, state.leap))


def is_rising(state: DriftState) -> Flag:
    """Steps that are too long raise the error well before a noisy signal shows them."""
    usual = maximum(state.mean_slope, sqrt(state.least_steepness))  # new targets may bring it back
    rising = state.recent_slope > tuned.RISING * usual
    return (state.may_leap > 0) & rising & (state.signal < CLEAR)


def is_even(state: DriftState) -> Flag:
    """A slope that has steepened is a critic's doing, and one that vanishes is being fitted.

    Under clipping a sigmoid's slope looks even at each error, so its vanishing is remembered.
    """
    forgotten = state.age > state.vanished_at + minimum(state.vanished_at, tuned.PATIENCE)
    gentle = state.last_squared_gradient < state.early_steepness / tuned.FLOOR**2
    return gentle & (forgotten | (state.signal >= CLEAR))
