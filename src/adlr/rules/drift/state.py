"""What `drift` remembers of one part of the weights, and how that part begins and ages."""

from typing import NamedTuple

from adlr.rules import Run
from adlr.rules.drift import tuned
from adlr.rules.drift.survey import ADAPTERS, FRESH, TABLES, TRAINED, Extent
from adlr.schedule import Clock
from adlr.tensors.scalars import Scalar, maximum, minimum, ratio, sqrt, where

LARGEST = 1e9  # on a slope with no end, the squares of larger weights would overflow


class DriftState(NamedTuple):
    rate: Scalar = 0.0  # in torch's units, before the part's decay
    ceiling: Scalar = 0.0  # likewise
    signal: Scalar = 0.0  # above 0 while the weights travel; -1 when they only jitter
    target: Scalar = 0.0
    relative_rate: Scalar = 0.0
    relative_ceiling: Scalar = 0.0
    relative_floor: Scalar = 0.0
    peak_factor: Scalar = 0.0  # the clock's highest since the part first had weights
    # From the survey.
    weights: Scalar = 0.0
    size: Scalar = 0.0
    least_size: Scalar = 0.0  # which it began with
    outputs: Scalar = 0.0  # of a lone layer, or else 0
    may_leap: Scalar = 0.0  # 1 for a lone layer that is under no softmax, or else 0
    has_heads: Scalar = 0.0  # 1 or 0
    is_head: Scalar = 0.0  # 1 or 0
    reach: Scalar = 0.0  # the relative ceiling that width and depth allow
    sgd_reach: Scalar = 0.0  # a further bound for SGD
    slack: Scalar = 0.0
    fresh: Scalar = 0.0  # 1 or 0
    damped: Scalar = 0.0  # 1 or 0
    blank: Scalar = 0.0  # 1 or 0
    orthogonal: Scalar = 0.0  # 1 for a fresh body under Muon, or else 0
    # From a run under format 1, or without adlr.
    handed_over: Scalar = 0.0  # its rate, until the next step has made that a relative one,
    inherited: Scalar = 0.0  # which then stays allowed
    # To tell a surge.
    last_squared_gradient: Scalar = 0.0
    steepest: Scalar = 0.0  # the most before that one, but for rare surges
    surges: Scalar = 0.0  # so far
    history_share: Scalar = 1.0  # what past gradients count for from this step on
    # Since the part last gained weights, or its gradient surged.
    age: Scalar = 0.0
    first_squared_gradient: Scalar = 0.0
    drop: Scalar = 0.0  # in the loss since the anchor, by the gradients on the way
    shrinkage: Scalar = 1.0  # of a head's gradient on its way, as far as its growth explains that
    earned_size: Scalar = 0.0  # the most that its travel has shown
    straight_steps: Scalar = 0.0  # those that went straight, less those that did not
    early_signal: Scalar = 1e9  # its magnitude, to compare with; out of reach until it is known
    early_steepness: Scalar = 0.0  # the most of the first steps,
    least_steepness: Scalar = 0.0  # and the least
    vanished_at: Scalar = 0.0  # the age at which the gradient last fell far below that
    mean_slope: Scalar = 0.0  # the gradient's length over all steps,
    recent_slope: Scalar = 0.0  # and over the last few
    leap: Scalar = 0.0  # the least step, before the decay
    measured_at: Scalar = 0.0  # the age at the last measurement,
    path: Scalar = 0.0  # the sum of the steps allowed since, but for the last one,
    last_step: Scalar = 0.0  # which no measurement has seen
    heads_are_far: Scalar = 0.0  # 1 or 0, for those that follow,
    heads_were_far: Scalar = 0.0  # and whether they ever were
    warmed: Scalar = 0.0  # from 0 to 1 over the warm-up
    exempt: Scalar = 0.0  # 1 while a part that began under a hold warms up regardless
    # Running means.
    agreement: Scalar = 0.0
    jitter: Scalar = 0.0
    usual_drop: Scalar = 0.0
    slope_left: Scalar = 0.0  # after the steps between two measurements, of the slope before them
    chase: Scalar = 0.0  # from 0 to 1, the longer some of that slope has been left, as in a GAN
    straightness: Scalar = 0.0  # the share of `drop` that the newest gradient confirms
    coherence: Scalar = 0.0  # the distance moved, over that which noise would give
    alive: Scalar = 0.0  # the share of a tensor's weights that have a gradient,
    most_alive: Scalar = 0.0  # and the most that it has been
    usual_gradient: Scalar = 0.0  # root mean squares, for SGD alone
    recent_gradient: Scalar = 0.0
    # For an optimizer whose step size is not known.
    step_size: Scalar = 0.0  # how far a unit of rate moves a weight, beside Adam on noise
    stride: Scalar = 0.0  # the same over single steps,
    longest_stride: Scalar = 0.0  # and the most since our own warm-up
    usual_distance: Scalar = 0.0  # running means
    usual_path: Scalar = 0.0
    was_held: Scalar = 0.0  # 1 if the path misses some steps since the last measurement


def begin(part: int, extent: Extent, gentle: bool, body: bool, adapting: bool) -> DriftState:
    """The state of a part that has just gained weights.

    It is `gentle` if no matrix is fresh, or as the new head of a repeated block, whose gradients
    a jittering head makes spike. `survey.body` says which part is the `body`.
    """
    orthogonal = body and extent.orthogonal and part == FRESH
    part = FRESH if part == TABLES else part  # tables differ only in their size
    reach = tuned.REACH[part] / (extent.rank_span if part == ADAPTERS else extent.span)
    top, slack = tuned.TOP, 0.0 if gentle else tuned.SLACK
    if extent.orthogonal and part == TRAINED:
        reach = max(reach, tuned.MUON_TRAINED_REACH / extent.rank_span)
    # There is little to gain then, and much to lose. Adapters begin as no change at all.
    start = min(reach, tuned.START) * (tuned.FLOOR**2 if gentle and part != ADAPTERS else 1.0)
    if orthogonal:
        reach, top, slack = tuned.MUON_REACH / extent.matrices, tuned.MUON_TOP, tuned.MUON_SLACK
        start = tuned.FLOOR**2 * min(reach, top)
    # SGD can spend a whole step on one direction, so that step has a length. An adapter's acts
    # only through a few ranks, which a count of weights does not show.
    by_length = tuned.SGD_LENGTH / sqrt(max(1, extent.weights))
    sgd_reach = tuned.FLOOR**2 * reach if part == ADAPTERS else by_length
    return DriftState(
        target=0.0 - slack,  # never -0.0
        slack=slack,
        relative_rate=start,
        relative_ceiling=min(reach, top),
        weights=float(extent.weights),
        size=extent.size,
        least_size=extent.size,
        reach=reach,
        sgd_reach=sgd_reach,
        fresh=float(part == FRESH),
        damped=float(body and not gentle),
        blank=float(extent.blank),
        orthogonal=float(orthogonal),
        exempt=float(not adapting),
    )


def usual_step(state: DriftState) -> Scalar:
    """Before the decay, and unless it leaps."""
    return state.relative_rate * state.warmed * state.size


def rms(squared_gradient: Scalar, state: DriftState) -> Scalar:
    return sqrt(ratio(squared_gradient, state.weights))


def pull(state: DriftState) -> Scalar:
    """The weight of this step's measurement in the running means."""
    steps, age = state.age - state.measured_at, minimum(state.age, tuned.HORIZON)
    weight = tuned.TRAIL * steps / maximum(1.0, age + tuned.TRAIL * steps)
    return where(state.measured_at == 0, 1.0, weight)


def catch_up(state: DriftState, clock: Clock) -> Scalar:
    """Undoes the decay from before the part had weights, which has all of its learning ahead."""
    peak = maximum(state.peak_factor, clock.factor)
    return where(peak > 0, ratio(1.0, peak), 1.0)


def decay_of(state: DriftState, run: Run) -> Scalar:
    return run.clock.factor * catch_up(state, run.clock)


def warm_up_steps(run: Run) -> Scalar:
    return tuned.WARM_UP * sqrt(minimum(run.length, tuned.HORIZON))


def decay_share(state: DriftState) -> Scalar:
    """A head that has grown stands for a scale on the outputs, which no decay should shrink."""
    return where(state.is_head > 0, ratio(state.least_size, state.size), 1.0)


def erasing_rate(state: DriftState, run: Run) -> Scalar:
    """The rate at which the weight decay, if there is one, undoes a warm-up's learning."""
    return 1 / (run.weight_decay * decay_share(state) * warm_up_steps(run))


def largest_size(state: DriftState, run: Run) -> Scalar:
    return minimum(LARGEST, erasing_rate(state, run) / tuned.TOP) if run.weight_decay else LARGEST
