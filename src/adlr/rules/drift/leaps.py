"""How a linear regression finds the scale of its targets, whatever that of its gradient.

It has no features to wreck, so while its slope goes on, one step may be as long as its way so far.
Classes have no such scale, and a leap would make a classifier memorise.
"""

from adlr.rules import Run
from adlr.rules.drift import tuned
from adlr.rules.drift.far import Travel
from adlr.rules.drift.state import DriftState, decay_of, largest_size, usual_step
from adlr.tensors.scalars import Flag, Scalar, maximum, minimum, ratio, where


def allow(state: DriftState) -> DriftState:
    """With no slack, which would raise the rate on top of a growth that noise makes overshoot."""
    return state._replace(may_leap=1.0, slack=0.0, target=0.0)


def observe(state: DriftState, travel: Travel, run: Run) -> tuple[DriftState, Scalar]:
    """The state with its next leap, and the size that this measurement earns, or else 0."""
    state = _note_steepness(state, travel.steepness)
    even = (state.may_leap > 0) & _slope_is_even(state, travel)
    far = even & _slope_goes_on(state, travel)
    way, step = where(far, travel.steep_distance, 0.0), maximum(state.leap, usual_step(state))
    longest = minimum(step / tuned.FLOOR, tuned.TOP * largest_size(state, run))
    leap = maximum(minimum(tuned.LEAP * way, longest), tuned.FLOOR * state.leap)
    landed = maximum(state.size, tuned.LANDING * ratio(way, state.relative_rate))
    earned = maximum(where(far, landed, 0.0), where(even, _crept_size(state, run), 0.0))
    return state._replace(leap=leap), earned


def _note_steepness(state: DriftState, steepness: Scalar) -> DriftState:
    least, most, early = state.least_steepness, state.early_steepness, state.age <= tuned.EARLY
    least = where(early, where(most == 0, steepness, minimum(least, steepness)), least)
    most = where(early, maximum(most, steepness), most)
    # The more the first gradients varied, the smaller a later one can be by chance.
    vanished = steepness < tuned.FLOOR**4 * least * ratio(least, most)
    vanished_at = where(vanished, state.age, state.vanished_at)
    return state._replace(least_steepness=least, early_steepness=most, vanished_at=vanished_at)


def _slope_is_even(state: DriftState, travel: Travel) -> Flag:
    """One that steepens is a critic's doing, and one that vanishes is being fitted.

    Under clipping a sigmoid's slope looks even at each error, so its vanishing is remembered.
    """
    lasting = state.vanished_at < tuned.FLOOR * state.age
    return lasting & (travel.steepness < state.early_steepness / tuned.FLOOR**2)


def _slope_goes_on(state: DriftState, travel: Travel) -> Flag:
    # The gradients confirm half of the drop, as the agreement is doubled. Noise cancels in a mean.
    return (state.usual_drop > 0) & (state.agreement > state.usual_drop) & (travel.drop > 0)


def _crept_size(state: DriftState, run: Run) -> Scalar:
    """Noise can hide the slope altogether, but steps that meet no resistance are too short."""
    doublings = minimum(1.0, state.signal + tuned.UNFELT) * decay_of(state, run)
    return where((doublings > 0) & (state.age > tuned.PATIENCE), state.size * 2**doublings, 0.0)
