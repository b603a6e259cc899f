"""What follows a gradient far larger than any before, from a corrupt label or from new targets.

The steps would all point its way, at a rate that was found for noise, and flatten the features.
The optimizer's memory of that gradient would then stall the run.
"""

from adlr.directions import History
from adlr.rules import Run
from adlr.rules.drift import tuned
from adlr.rules.drift.state import DriftState
from adlr.tensors.scalars import Scalar, choose, maximum, ratio, sqrt, where

AFRESH = dict.fromkeys(["age", "measured_at", "path", "last_step", "warmed", "drop"], 0.0)
AFRESH |= dict.fromkeys(["chase", "early_steepness", "vanished_at", "straight_steps"], 0.0)
AFRESH |= {"shrinkage": 1.0}


def observe(state: DriftState, squared_gradient: Scalar, run: Run) -> DriftState:
    """Acts on the last step's gradient, since a GPU has not yet delivered this one's."""
    last = state.last_squared_gradient
    share = _share_to_keep(last, state.steepest, state.age, run)
    # A rare surge sets no record, or the next would pass. Frequent ones must, to end the warm-up.
    rare = (share < 1) & (state.warmed >= 1)
    steepest = where(rare, state.steepest, maximum(state.steepest, last))
    if (surged := share < 1) is not False:
        state = choose(surged, state._replace(surges=state.surges + 1, **AFRESH), state)
    if not run.step_size_is_known:  # its memory is out of reach, so no surge may get in
        share = _share_to_keep(squared_gradient, steepest, state.age, run)
    return state._replace(
        steepest=steepest, last_squared_gradient=squared_gradient, history_share=share
    )


def history(paced: DriftState) -> History:
    """A surge leaves little else in Adam's moments, so its bias correction must begin again."""
    return History(
        paced.history_share, where((paced.age == 1) & (paced.history_share < 1), 0.0, 1.0)
    )


def _share_to_keep(squared_gradient: Scalar, record: Scalar, age: Scalar, run: Run) -> Scalar:
    if run.min_lr == run.max_lr:  # the user has taken over
        return 1.0
    surge = sqrt(ratio(squared_gradient, record))
    return 1 / where((surge > tuned.SURGE) & (age > tuned.EARLY), surge, 1.0)
