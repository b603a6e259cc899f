"""What to do while steps leave the slope as it was: two players chase each other, as in a GAN.

With noise or overshoot, as in ordinary training, nothing is left of that slope.
"""

from adlr.rules import Run
from adlr.rules.drift import tuned
from adlr.rules.drift.state import DriftState
from adlr.tensors.scalars import Flag, Scalar, clamp, maximum, where

NO_BIAS = 1e-7  # what is left of Adam's bias correction, which takes its momentum to be constant


def momentum_share(state: DriftState, run: Run) -> Scalar:
    """Momentum averages noise and overshoot. With neither it is lag, which makes a GAN spiral."""
    if run.min_lr == run.max_lr:  # the user has taken over
        return 1.0
    low, high = tuned.CHASE
    cut = state.damped * clamp(0.0, (state.slope_left - low) / (high - low), 1.0)
    return where(_can_cut(state, run), 1 - cut, 1.0)


def raised_target(state: DriftState, signal: Scalar, target: Scalar, run: Run) -> Scalar:
    """Steps that keep going downhill and get nowhere are too long.

    Momentum alone does that at the start of a plateau, so until it can be cut the rate only waits.
    """
    early, late = (
        target + tuned.HEADWAY * maximum(0.0, state.slope_left - share) for share in tuned.SWING
    )
    return where(_can_cut(state, run), late, clamp(target, signal, early))


def _can_cut(state: DriftState, run: Run) -> Flag:
    return run.momentum**state.age < NO_BIAS
