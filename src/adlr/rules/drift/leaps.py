"""How a linear regression finds the scale of its targets, whatever that of its gradient.

It has no features to wreck, so while its slope goes on, one step may be as long as its way so far.
Classes have no such scale, and a leap would make a classifier memorise.
"""

from adlr.rules import Run
from adlr.rules.drift import tuned
from adlr.rules.drift.far import Travel
from adlr.rules.drift.state import DriftState, largest_size
from adlr.tensors.scalars import Flag, Scalar, maximum, minimum, ratio, where


def observe(state: DriftState, travel: Travel, run: Run) -> tuple[DriftState, Scalar]:
    """The state with its next leap, and the size that this measurement earns, or else 0."""
    early = where(state.age <= tuned.EARLY, travel.steepness, 0.0)
    state = state._replace(early_steepness=maximum(state.early_steepness, early))
    far = (state.may_leap > 0) & _slope_goes_on(state, travel)
    way = where(far, travel.steep_distance, 0.0)
    step = maximum(state.leap, state.relative_rate * state.warmed * state.size)
    longest = minimum(step / tuned.FLOOR, tuned.TOP * largest_size(state, run))
    leap = maximum(minimum(tuned.LEAP * way, longest), tuned.FLOOR * state.leap)
    landed = maximum(state.size, tuned.LANDING * ratio(way, state.relative_rate))
    return state._replace(leap=leap), where(far, landed, 0.0)


def _slope_goes_on(state: DriftState, travel: Travel) -> Flag:
    # The gradients confirm half of the drop, as the agreement is doubled. Noise cancels in a mean.
    confirmed = (state.usual_drop > 0) & (state.agreement > state.usual_drop) & (travel.drop > 0)
    # A slope that steepens is a critic's doing, and a leap would saturate the generator.
    return confirmed & (tuned.FLOOR**2 * travel.steepness < state.early_steepness)
