"""The unit of an optimizer's rate, for one that `drift` does not know."""

import math

from adlr.rules import Run
from adlr.rules.drift import tuned
from adlr.rules.drift.state import DriftState, decay_of, warm_up_steps
from adlr.tensors.scalars import Flag, Scalar, lerp, maximum, minimum, ratio, sqrt, where

UNKNOWN_STEP_SIZE = 100.0  # more than any optimizer's, so that its first steps are harmless


def gauge(
    state: DriftState, distance: Scalar, steps: Scalar, weight: Scalar, seen: Flag, run: Run
) -> DriftState:
    """Reads an optimizer's step size off the distance that the weights went."""
    weight = where(seen, weight, 0.0)
    # Pruning and the like move the weights too, and one such jump must not be remembered.
    expected = ratio(state.usual_distance, state.usual_path) * state.path
    plausible = where(expected > 0, minimum(distance, expected / tuned.FLOOR), distance)
    usual_distance = lerp(state.usual_distance, plausible, weight)
    usual_path = lerp(state.usual_path, state.path, weight)
    usual, newest = ratio(usual_distance, usual_path), ratio(distance, state.path)
    # Steps that are too long cancel, so only a single one shows their length.
    plausible = minimum(newest, maximum(state.stride, state.step_size) / tuned.FLOOR)
    single = lerp(state.stride, plausible, where(seen & (steps == 1), tuned.FLOOR, 0.0))
    warming = state.age <= warm_up_steps(run)
    longest = maximum(state.longest_stride, where(warming, 0.0, usual))
    # It rises at once. It falls by steps, since some optimizers hardly move at first, and only
    # so far, or else dead units and vanishing gradients would raise the rate without end.
    middling = _middling(run)
    least = maximum(single, tuned.FLOOR * longest) / middling
    # Later on, one odd step would set the rate for many.
    newest = where(steps == 1, where(warming, newest / middling, 0.0), newest)
    # Lower rates give shorter strides, which must not undo a decay.
    decay = where(warming, 1.0, decay_of(state, run))
    fall = tuned.FLOOR ** where(decay < tuned.FLOOR, weight * decay, steps)
    step_size = maximum(maximum(usual, newest), maximum(least, state.step_size * fall))
    return state._replace(
        step_size=where(seen, step_size, state.step_size),
        stride=single,
        longest_stride=longest,
        usual_distance=usual_distance,
        usual_path=usual_path,
        was_held=0.0,
    )


def allowance(state: DriftState, run: Run) -> Scalar:
    """A measured step size holds a coherence, and the constants were found for Adam's own."""
    return sqrt(_middling(run)) / where(state.fresh > 0, run.memory, 1.0)


def _middling(run: Run) -> float:
    """The geometric middle of the coherence that momentum allows."""
    return math.sqrt(math.sqrt((1 + run.momentum) / (1 - run.momentum)))
