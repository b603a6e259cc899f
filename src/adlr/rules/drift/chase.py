"""What to do while steps leave the slope as it was: two players chase each other, as in a GAN.

With noise or overshoot, as in ordinary training, nothing is left of that slope.
"""

from adlr.rules import Run
from adlr.rules.drift import tuned
from adlr.rules.drift.state import DriftState
from adlr.tensors.scalars import Flag, Scalar, clamp, lerp, maximum, minimum, ratio, where

NO_BIAS = 1e-5  # what is left of Adam's bias correction, which takes its momentum to be constant


def observe(state: DriftState, steps: Scalar, run: Run) -> DriftState:
    """A chase builds up, and fades slowly: a rate that is too high hides one that goes on."""
    change = lerp(-tuned.FADE, 1.0, _chase_now(state, run)) * ratio(steps, state.age)
    return state._replace(chase=where(state.warmed < 1, 0.0, clamp(0.0, state.chase + change, 1.0)))


def ceiling_share(state: DriftState, run: Run) -> Scalar:
    """A player that outruns the other collapses, however well the signal speaks of its rate."""
    # A head that has left no longer shows its lag here, by which a value network guards a policy.
    # Where no chase can be told, the halving only keeps a body on a slope from saturating.
    guarded = run.adam_like or state.slope_left > tuned.UNFINISHED
    return maximum(tuned.FLOOR, 1 - maximum(state.chase, state.heads_were_far * guarded))


def momentum_share(state: DriftState, run: Run) -> Scalar:
    """Momentum averages noise and overshoot. With neither it is lag, which makes a GAN spiral."""
    if run.min_lr == run.max_lr:  # the user has taken over
        return 1.0
    return 1 - maximum(state.chase, _chase_now(state, run))


def restrained(state: DriftState, relative_rate: Scalar, run: Run) -> Scalar:
    """Until Adam's momentum can be cut, only a low rate keeps a chase from spiralling."""
    low = minimum(relative_rate, maximum(tuned.FLOOR**2 * tuned.TOP, state.inherited))
    exempt = _can_cut(state, run) | (state.orthogonal > 0)
    return where(exempt, relative_rate, lerp(relative_rate, low, _strength(state, run)))


def _chase_now(state: DriftState, run: Run) -> Scalar:
    return where(_can_cut(state, run), _strength(state, run), 0.0)


def _strength(state: DriftState, run: Run) -> Scalar:
    if not run.adam_like:
        return 0.0
    low, high = tuned.CHASE
    return state.fresh * state.damped * clamp(0.0, (state.slope_left - low) / (high - low), 1.0)


def _can_cut(state: DriftState, run: Run) -> Flag:
    return run.momentum**state.age < NO_BIAS
