"""Whether weights are far from their goal, though their start does not show it."""

from typing import NamedTuple

from adlr.rules.drift import tuned
from adlr.rules.drift.state import DriftState, pull, rms
from adlr.tensors.scalars import Flag, Scalar, clamp, lerp, magnitude, maximum, ratio, where


class Travel(NamedTuple):
    """What one measurement shows of the way that the weights have come."""

    distance: Scalar  # from the anchor, as a root mean square
    steep_distance: Scalar  # weighted by squared gradients, since a layer may travel alone
    drop: Scalar  # in the loss over that distance, by the newest gradient
    last_drop: Scalar  # the same since the last measurement
    slope_left: Scalar
    coherence: Scalar


def observe(state: DriftState, travel: Travel) -> DriftState:
    drop, weight = state.drop + travel.last_drop, pull(state)
    drop = where(state.may_leap > 0, maximum(0.0, drop), drop)  # lest an overshoot end all leaps
    confirmed = where(drop > 0, clamp(-1.0, ratio(travel.drop, drop), 1.0), -1.0)
    steps, early = state.age - state.measured_at, state.age <= tuned.PATIENCE / tuned.BUILDING
    state = state._replace(
        drop=drop * (1 - weight),
        usual_drop=lerp(state.usual_drop, drop, weight),
        straightness=lerp(state.straightness, confirmed, weight),
        straight_steps=maximum(0.0, state.straight_steps + steps * _credit(state, confirmed)),
        early_signal=where(early, magnitude(state.signal), state.early_signal),
    )
    far = where(_heads_go_straight(state), state.has_heads, 0.0)
    return state._replace(heads_are_far=far, heads_were_far=maximum(state.heads_were_far, far))


def is_far(state: DriftState, travel: Travel, granted: Scalar) -> Flag:
    """Up to the `granted` size, a large first gradient counts as evidence."""
    lone, ripe = state.outputs > 0, state.warmed >= 1
    patient = ripe & (state.age > tuned.PATIENCE)
    # A GAN's players leave their slope too, but they go round, and a fitted model's slope vanishes.
    straight = (state.straightness > tuned.STRAIGHT) & (state.slope_left > tuned.UNFINISHED)
    by_course = straight & (patient | (lone & ripe)) & (state.fresh > 0) & (state.has_heads == 0)
    # Noise hides a straight course, but not the signal.
    trusted = (_began_steeply(state) & (state.size < granted)) | (patient & _signal_builds(state))
    return by_course | (lone & trusted & (state.agreement > 0) & (travel.drop > 0))


def _credit(state: DriftState, confirmed: Scalar) -> Scalar:
    """For one step: 1 at the bar for going straight, and below 0 if it did not even roughly."""
    span = tuned.STRAIGHT - tuned.ROUGHLY_STRAIGHT
    return where(state.warmed < 1, 0.0, (confirmed - tuned.ROUGHLY_STRAIGHT) / span)


def _heads_go_straight(state: DriftState) -> Flag:
    # In a warm-up any head may go straight, so it then takes a large first gradient too.
    telling = (state.warmed >= 1) | _began_steeply(state)
    # The mean is slow to see targets that jump, and the noise of small batches holds it down.
    lately = state.straight_steps > tuned.PATIENCE
    return telling & ((state.straightness > tuned.STRAIGHT) | lately)


def _signal_builds(state: DriftState) -> Flag:
    """On an even slope it rises with the age, and it falls for a probe that memorises."""
    noisy = state.slope_left < tuned.UNFINISHED  # a GAN's players leave more
    least = where(state.straightness > tuned.ROUGHLY_STRAIGHT, 0.0, 1.0)
    return noisy & (state.signal > maximum(tuned.BUILDING * state.early_signal, least))


def _began_steeply(state: DriftState) -> Flag:
    """Not times the outputs, or the noise of a classifier's small batch could pass."""
    gradient = rms(state.first_squared_gradient, state)
    return tuned.DISTANCE * gradient > tuned.LONE_GROWTH * state.least_size
