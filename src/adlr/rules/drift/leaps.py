"""How a linear regression finds the scale of its targets, whatever that of its gradient.

It has no features to wreck, so while its slope goes on, one step may be as long as its way so far.
Classes have no such scale, and a leap would make a classifier memorise.
"""

from adlr.rules import Run
from adlr.rules.drift import steepness, tuned
from adlr.rules.drift.far import Travel
from adlr.rules.drift.state import DriftState, decay_of, largest_size, usual_step
from adlr.tensors.scalars import Flag, Scalar, maximum, minimum, ratio, where


def allow(state: DriftState) -> DriftState:
    """With no slack, which would raise the rate on top of a growth that noise makes overshoot."""
    return state._replace(may_leap=1.0, slack=0.0, target=0.0)


def observe(state: DriftState, travel: Travel, run: Run) -> tuple[DriftState, Scalar]:
    """The state with its next leap, and the size that this measurement earns, or else 0."""
    even = (state.may_leap > 0) & steepness.is_even(state)
    far = even & _slope_goes_on(state, travel)
    way, step = where(far, travel.steep_distance, 0.0), maximum(state.leap, usual_step(state))
    longest = minimum(step / tuned.FLOOR, tuned.TOP * largest_size(state, run))
    leap = maximum(minimum(tuned.LEAP * way, longest), tuned.FLOOR * state.leap)
    landed = maximum(state.size, tuned.LANDING * ratio(way, state.relative_rate))
    earned = maximum(where(far, landed, 0.0), where(even, _crept_size(state, run), 0.0))
    return state._replace(leap=leap), earned


def _slope_goes_on(state: DriftState, travel: Travel) -> Flag:
    # The gradients confirm half of the drop, as the agreement is doubled. Noise cancels in a mean.
    return (state.usual_drop > 0) & (state.agreement > state.usual_drop) & (travel.drop > 0)


def _crept_size(state: DriftState, run: Run) -> Scalar:
    """Noise can hide the slope altogether, but steps that meet no resistance are too short."""
    doublings = minimum(1.0, state.signal + tuned.UNFELT) * decay_of(state, run)
    return where((doublings > 0) & (state.age > tuned.PATIENCE), state.size * 2**doublings, 0.0)
