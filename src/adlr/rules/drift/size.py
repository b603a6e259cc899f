"""The size of fresh weights whose start says little of how far they must go.

That is so if they begin at nothing, if a regression's targets are large, and for a layer that
trains alone, as a linear probe does.
"""

from typing import NamedTuple

from adlr.rules import Run
from adlr.rules.drift import tuned
from adlr.rules.drift.state import DriftState, erasing_rate, pull
from adlr.tensors.scalars import (
    Flag,
    Scalar,
    clamp,
    exp,
    lerp,
    maximum,
    minimum,
    ratio,
    sqrt,
    where,
)

UNBOUNDED = 1e9
LARGEST = 1e9  # on a slope with no end, the squares of larger weights would overflow


class Travel(NamedTuple):
    """What one measurement shows of the way that the weights have come."""

    distance: Scalar  # from the anchor, as a root mean square
    steep_distance: Scalar  # weighted by squared gradients, since a head may travel alone
    drop: Scalar  # in the loss over that distance, by the newest gradient
    last_drop: Scalar  # the same since the last measurement
    slope_left: Scalar
    coherence: Scalar


def begin_alone(state: DriftState, outputs: int) -> DriftState:
    """Width sets no ceiling, since that guards hidden layers."""
    return state._replace(outputs=float(outputs), reach=UNBOUNDED, relative_rate=tuned.START)


def observe(state: DriftState, travel: Travel, run: Run) -> DriftState:
    drop, weight = state.drop + travel.last_drop, pull(state)
    confirmed = where(drop > 0, clamp(-1.0, ratio(travel.drop, drop), 1.0), -1.0)
    state = state._replace(
        drop=drop * (1 - weight), straightness=lerp(state.straightness, confirmed, weight)
    )
    whole_way = (1 + tuned.TRAIL) * travel.steep_distance  # since the start, at a steady speed
    grown = where(_is_far(state), minimum(whole_way, state.size / tuned.FLOOR), 0.0)
    # With several heads, one may have far to go while another, such as a policy, has arrived.
    earned = maximum(state.earned_size, state.one_head * grown)
    most = maximum(minimum(earned, LARGEST), _granted_size(state))
    if run.weight_decay:
        most = minimum(most, erasing_rate(run) / tuned.TOP)
    # Jitter must not count, or it would feed itself.
    shown = where((state.blank > 0) & (state.agreement > 0), travel.distance, minimum(grown, most))
    size = maximum(_searched_size(state, travel, most, run), shown)
    return state._replace(size=size, earned_size=earned)


def _is_far(state: DriftState) -> Flag:
    """Whether the way that the weights have come still slopes down as it did when they took it.

    A GAN's players leave their slope too, but they go round, and a fitted model's slope vanishes.
    """
    straight = state.straightness > tuned.STRAIGHT
    still = ((state.age > tuned.PATIENCE) | (state.outputs > 0)) & (state.warmed >= 1)
    return (state.fresh > 0) & straight & still & (state.slope_left > tuned.UNFINISHED)


def _granted_size(state: DriftState) -> Scalar:
    """Under a mean squared error, the way to go is about the first gradient times the outputs."""
    gradient = sqrt(ratio(state.first_squared_gradient, state.weights))
    growth = where(state.outputs > 1, tuned.LONE_GROWTH, 1.0)  # one output may be a GAN's critic
    distance = gradient * maximum(1.0, state.outputs)
    return maximum(state.least_size * growth, tuned.DISTANCE * distance)


def _searched_size(state: DriftState, travel: Travel, most: Scalar, run: Run) -> Scalar:
    """A lone layer has no features to wreck, so it grows fast while its steps leave the slope."""
    if not run.step_size_is_known:  # its measure goes astray once the layer has arrived
        return state.size
    # Steps that shrink as the gradient vanishes leave the slope too, but no higher rate is due.
    left = maximum(0.0, travel.slope_left) * minimum(1.0, travel.coherence)
    size = minimum(state.size * exp(left - tuned.UNFINISHED), most)
    unfinished = (state.warmed < 1) | (state.slope_left > tuned.UNFINISHED)
    searching = (state.outputs > 0) & (state.measured_at > 0) & unfinished
    return where(searching, maximum(size, state.least_size), state.size)
