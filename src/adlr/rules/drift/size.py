"""The size of fresh weights whose start says little of how far they must go.

That is so if they begin at nothing, if a regression's targets are large, and for a layer that
trains alone, as a linear probe does.
"""

from adlr.rules import Run
from adlr.rules.drift import tuned
from adlr.rules.drift.state import DriftState, warm_up_steps
from adlr.tensors.scalars import Flag, Scalar, exp, maximum, minimum, ratio, sqrt, where

UNBOUNDED = 1e9


def begin_alone(state: DriftState, outputs: int) -> DriftState:
    """Width sets no ceiling, since that guards hidden layers."""
    return state._replace(
        outputs=float(outputs),
        least_size=state.size,
        reach=UNBOUNDED,
        relative_rate=tuned.START,
    )


def travelled_size(state: DriftState, travelled: Scalar, straight: Flag, run: Run) -> Scalar:
    """What the distance from the anchor shows. Jitter must not count, or it would feed itself."""
    bounded = where(straight, minimum(travelled, _most_size(state, run)), 0.0)
    return where(state.blank > 0, travelled, bounded)


def searched_size(state: DriftState, slope_left: Scalar, speed: Scalar, run: Run) -> Scalar:
    """A lone layer has no features to wreck, so it grows fast while its steps leave the slope.

    `speed` is the distance moved, over that which the same rate would give on noise.
    """
    if not run.step_size_is_known:  # its measure goes astray once the layer has arrived
        return state.size
    # Steps that shrink as the gradient vanishes leave the slope too, but no higher rate is due.
    left = maximum(0.0, slope_left) * minimum(1.0, speed)
    size = minimum(state.size * exp(left - tuned.LONE_SLOPE), _most_size(state, run))
    unfinished = (state.warmed < 1) | (state.slope_left > tuned.LONE_SLOPE)
    searching = (state.outputs > 0) & (state.measured_at > 0) & unfinished
    return where(searching, maximum(size, state.least_size), state.size)


def _most_size(state: DriftState, run: Run) -> Scalar:
    """Under a mean squared error, the way to go is about the first gradient times the outputs.

    Growth needs a bound, since the players of a GAN look as if they had far to go at any rate.
    """
    gradient = sqrt(ratio(state.first_squared_gradient, state.weights))
    distance = state.fresh * gradient * maximum(1.0, state.outputs)
    growth = where(state.outputs > 1, tuned.LONE_GROWTH, 1.0)  # one output may be a GAN's critic
    most = maximum(state.least_size * growth, tuned.DISTANCE * distance)
    if run.weight_decay:  # which must not erase the weights
        return minimum(most, 1 / (run.weight_decay * warm_up_steps(run) * tuned.TOP))
    return most
