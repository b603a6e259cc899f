"""How far a lone layer must go, as in a linear probe or a regression.

Its initial weights say little of that, and there are no features for a high rate to wreck. So its
size grows quickly while steps leave the slope as it was, and shrinks again if they do not.
"""

from adlr.rules import Run
from adlr.rules.drift import tuned
from adlr.rules.drift.state import DriftState, warm_up_steps
from adlr.tensors.scalars import Scalar, exp, maximum, minimum, where

UNBOUNDED = 1e9


def begin(state: DriftState, outputs: int) -> DriftState:
    """Width sets no ceiling, since that guards hidden layers. One output may be a GAN's critic."""
    return state._replace(
        outputs=float(outputs),
        least_size=state.size,
        most_size=state.size * (tuned.LONE_GROWTH if outputs > 1 else 1.0),
        reach=UNBOUNDED,
        relative_rate=tuned.START,
    )


def most_size(state: DriftState, gradient: Scalar) -> Scalar:
    """Under a mean squared error, the way to go is about the first gradient times the outputs.

    The search needs a bound, since the players of a GAN leave the slope as it was at any rate.
    """
    distance = where(state.age == 0, gradient * state.outputs, 0.0)
    return maximum(state.most_size, tuned.LONE_DISTANCE * distance)


def next_size(state: DriftState, slope_left: Scalar, speed: Scalar, run: Run) -> Scalar:
    """`speed` is the distance moved, over that which the same rate would give on noise."""
    if not run.step_size_is_known:  # its measure goes astray once the layer has arrived
        return state.size
    # Steps that shrink as the gradient vanishes leave the slope too, but no higher rate is due.
    left = maximum(0.0, slope_left) * minimum(1.0, speed)
    size = minimum(state.size * exp(left - tuned.LONE_SLOPE), state.most_size)
    if run.weight_decay:  # which must not erase the weights
        size = minimum(size, 1 / (run.weight_decay * warm_up_steps(run) * tuned.TOP))
    unfinished = (state.warmed < 1) | (state.slope_left > tuned.LONE_SLOPE)
    searching = (state.outputs > 0) & (state.measured_at > 0) & unfinished
    return where(searching, maximum(size, state.least_size), state.size)
