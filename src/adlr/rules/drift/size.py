"""The size of fresh weights whose start says little of how far they must go.

That is so if they begin at nothing, if a regression's targets are large, and for a layer that
trains alone, as a linear probe does.
"""

from adlr.rules import Run
from adlr.rules.drift import leaps, steepness, tuned
from adlr.rules.drift.far import Travel, is_far
from adlr.rules.drift.state import DriftState, begin, decay_share, largest_size, rms
from adlr.rules.drift.survey import FRESH, Facts, extent
from adlr.tensors.scalars import Flag, Scalar, choose, exp, maximum, minimum, ratio, sqrt, where

UNBOUNDED = 1e9


def begin_alone(state: DriftState, outputs: int) -> DriftState:
    """Width sets no ceiling, since that guards hidden layers."""
    return state._replace(outputs=float(outputs), reach=UNBOUNDED, relative_rate=tuned.START)


def begin_head(head: list[Facts]) -> DriftState:
    """For when it leaves its leader. It is then a fresh lone layer, and has no time to lose."""
    # As if under a hold, so that one which has begun by then still lets it find a rate.
    state = begin(FRESH, extent(head, FRESH, []), gentle=False, body=False, adapting=False)
    return begin_alone(state, head[0].shape[0])._replace(is_head=1.0, warmed=1.0, slope_left=1.0)


def is_apart(head: DriftState) -> Flag:
    """Whether a head that has left is still on its way, or has grown too much to come back."""
    grown = maximum(head.size, head.earned_size) > tuned.LONE_GROWTH * head.least_size
    return grown | ((head.measured_at > 0) & (head.slope_left > tuned.UNFINISHED))


def shrinkage(state: DriftState, squared_gradient: Scalar, run: Run) -> Scalar:
    """Under clipping a head's gradient shrinks as it grows, and Adam's memory would stall it."""
    unfinished = (state.is_head > 0) & (state.slope_left > tuned.UNFINISHED)
    if (on_its_way := unfinished & run.adam_like & (run.min_lr != run.max_lr)) is False:
        return state.shrinkage  # which spares a GPU the kernels below
    now = maximum(decay_share(state), sqrt(ratio(squared_gradient, state.first_squared_gradient)))
    # Noise and arrival shrink it a little too, and then shorter steps are due.
    return minimum(state.shrinkage, where(on_its_way, tuned.LONE_GROWTH * now, 1.0))


def resize(state: DriftState, travel: Travel, run: Run) -> DriftState:
    whole_way = (1 + tuned.TRAIL) * travel.steep_distance  # since the start, at a steady speed
    granted, largest = _granted_size(state), largest_size(state, run)
    grown = where(is_far(state, travel, granted), minimum(whole_way, state.size / tuned.FLOOR), 0.0)
    state, landed = leaps.observe(state, travel, run)
    grown = maximum(grown, landed)
    earned = maximum(state.earned_size, grown)
    most = minimum(maximum(earned, granted), largest)
    most = where(state.is_head > 0, largest, most)  # it has left for going straight
    # Jitter must not count, or it would feed itself.
    shown = where((state.blank > 0) & (state.agreement > 0), travel.distance, minimum(grown, most))
    size = maximum(_searched_size(state, travel, most, run), shown)
    return choose(steepness.is_rising(state), state, state._replace(size=size, earned_size=earned))


def _granted_size(state: DriftState) -> Scalar:
    """Under a mean squared error, the way to go is about the first gradient times the outputs."""
    growth = where(state.outputs > 1, tuned.LONE_GROWTH, 1.0)  # one output may be a GAN's critic
    distance = rms(state.first_squared_gradient, state) * maximum(1.0, state.outputs)
    return maximum(state.least_size * growth, tuned.DISTANCE * distance)


def _searched_size(state: DriftState, travel: Travel, most: Scalar, run: Run) -> Scalar:
    """A lone layer has no features to wreck, so it grows fast while its steps leave the slope."""
    if not run.step_size_is_known:  # its measure goes astray once the layer has arrived
        return state.size
    # Steps that shrink as the gradient vanishes leave the slope too, but no higher rate is due.
    left = maximum(0.0, travel.slope_left)
    # Nor is a lower one for a head, whose clipped gradient shrinks as that of the body grows.
    least = state.is_head * minimum(left, tuned.UNFINISHED)
    left = maximum(left * minimum(1.0, travel.coherence), least)
    size = minimum(state.size * exp(left - tuned.UNFINISHED), most)
    unfinished = (state.warmed < 1) | (state.slope_left > tuned.UNFINISHED)
    searching = (state.outputs > 0) & (state.measured_at > 0) & unfinished
    return where(searching, maximum(size, state.least_size), state.size)
