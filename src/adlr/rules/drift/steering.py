"""The rate of one part of the weights: a ceiling keeps it safe, and the signal tunes it below.

A relative rate is a step over the size of the weights. These 21 numbers are all that is tuned.
"""

import math
from typing import NamedTuple

from adlr.rules import Run
from adlr.rules.drift.survey import ADAPTERS, FRESH, TABLES, TRAINED, Extent
from adlr.schedule import Clock
from adlr.tensors.scalars import (
    Flag,
    Scalar,
    clamp,
    exp,
    lerp,
    magnitude,
    maximum,
    minimum,
    ratio,
    sqrt,
    where,
)

REACH = {  # the relative ceiling, times the span
    FRESH: 30.0,  # above it, wide transformers stall
    TRAINED: 13.0,  # about half of that at which pretrained encoders collapse
    ADAPTERS: 2.5,  # the same, for a span that counts ranks
}
TOP = 0.4  # however narrow the network
START = 0.05  # a relative rate that suits most narrow networks
FLOOR = 0.5  # of the highest rate so far: weights that turn back disagree at any rate
SLACK = 0.45  # the disagreement to put up with, since the best rates do cause some jitter
DYING = 4.0  # takes the slack away once about a tenth of the weights have lost their gradient
GAIN = 2.0  # a steady signal moves the rate as a power of the age, and this is the highest
WARM_UP = 2.5  # steps, over the root of the run's length: Adam's first are its most coherent
HORIZON = 2_000  # steps after which nothing slows down further, so that a long run still reacts
TRAIL = 3.0  # the anchor and the running means reach back about a quarter of the age
CHASE = (0.05, 0.15)  # shares of the slope that outlast the steps: between them, momentum is cut
HEADWAY = 4.0  # the signal that steady travel gives at least, over the share of the slope left
SWING = (0.5, 0.3)  # the shares that slow travel can leave, before the cut is possible and after
SGD_LENGTH = 5.0  # of SGD's step, in sizes: above it, GANs and pretrained encoders collapse
# An orthogonal step has the same effect at any width, so only depth bounds Muon on a fresh body.
MUON_REACH = 12.0  # over the number of matrices: deep post-norm transformers are fragile
MUON_TOP = 0.8  # narrow networks gain nothing above it
MUON_SLACK = 0.2  # its steps jitter less than Adam's at the best rate

NO_BIAS = 1e-7  # what is left of Adam's bias correction, which takes its momentum to be constant
UNKNOWN_STEP_SIZE = 100.0  # more than any optimizer's, so that its first steps are harmless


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
    reach: Scalar = 0.0  # the relative ceiling that width and depth allow
    sgd_reach: Scalar = 0.0  # a further bound for SGD
    slack: Scalar = 0.0
    fresh: Scalar = 0.0  # 1 or 0
    damped: Scalar = 0.0  # 1 or 0
    blank: Scalar = 0.0  # 1 or 0
    orthogonal: Scalar = 0.0  # 1 or 0
    # From a run under format 1, or without adlr.
    handed_over: Scalar = 0.0  # its rate, until the next step has made that a relative one,
    inherited: Scalar = 0.0  # which then stays allowed
    # Since the part last gained weights.
    age: Scalar = 0.0
    measured_at: Scalar = 0.0  # the age at the last measurement,
    path: Scalar = 0.0  # the sum of the steps allowed since, but for the last one,
    last_step: Scalar = 0.0  # which no measurement has seen
    warmed: Scalar = 0.0  # from 0 to 1 over the warm-up
    exempt: Scalar = 0.0  # 1 while a part that began under a hold warms up regardless
    # Running means.
    agreement: Scalar = 0.0
    jitter: Scalar = 0.0
    slope_left: Scalar = 0.0  # after the steps between two measurements, of the slope before them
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


def begin(
    part: int, extent: Extent, gentle: bool, body: bool, orthogonal: bool, adapting: bool
) -> DriftState:
    """The state of a part that has just gained weights.

    It is `gentle` if no matrix is fresh, and the `body` if no part has more tensors.
    """
    part = FRESH if part == TABLES else part  # tables differ only in their size
    reach, top, slack = REACH[part] / extent.span, TOP, 0.0 if gentle else SLACK
    # A model that is trained throughout has little to gain and much to lose.
    start = min(reach, START) * (FLOOR**2 if gentle and part == TRAINED else 1.0)
    if orthogonal:
        reach, top, slack = MUON_REACH / extent.matrices, MUON_TOP, MUON_SLACK
        start = FLOOR**2 * min(reach, top)
    # SGD can spend a whole step on one direction, so that step has a length. An adapter's acts
    # only through a few ranks, which a count of weights does not show.
    sgd_reach = FLOOR**2 * reach if part == ADAPTERS else SGD_LENGTH / sqrt(max(1, extent.weights))
    return DriftState(
        target=0.0 - slack,  # never -0.0
        slack=slack,
        relative_rate=start,
        relative_ceiling=min(reach, top),
        weights=float(extent.weights),
        size=extent.size,
        reach=reach,
        sgd_reach=sgd_reach,
        fresh=float(part == FRESH),
        damped=float(body and not gentle),
        blank=float(extent.blank),
        orthogonal=float(orthogonal),
        exempt=float(not adapting),
    )


def pull(state: DriftState) -> Scalar:
    """The weight of this step's measurement in the running means."""
    steps, age = state.age - state.measured_at, minimum(state.age, HORIZON)
    return where(state.measured_at == 0, 1.0, TRAIL * steps / maximum(1.0, age + TRAIL * steps))


def advance(state: DriftState, sums: list[Scalar], run: Run) -> DriftState:
    along, uphill, bend, away, moved, gauged, count, live, tensors = sums
    first, age = state.measured_at == 0, minimum(state.age, HORIZON)
    steps, weight = maximum(1.0, state.age - state.measured_at), pull(state)

    spent = 1 - run.momentum**steps  # the share of the last measured gradient that has acted by now
    agreement = where(first, 0.0, lerp(state.agreement, 2 * along, weight))
    jitter = where(first, 0.0, lerp(state.jitter, bend / spent, weight))
    signal = where(jitter > 0, ratio(agreement, jitter), where(agreement < 0, -1.0, 1.0))
    slope_left = ratio(-uphill, maximum(magnitude(uphill), magnitude(bend - uphill)))

    distance, speed_of_noise = sqrt(ratio(moved, gauged)), _speed_of_noise(steps, run)
    speed = where(first, 1.0, minimum(1.0, ratio(distance, state.path)))
    if not run.step_size_is_known:
        seen = (state.measured_at > 0) & (state.was_held == 0) & (state.path > 0) & (gauged > 0)
        state = _gauge(state, distance / speed_of_noise, steps, weight, seen, run)

    gain = GAIN / (age + _warm_up(run)) * _decay(state, run) * run.clock.warm_up
    alive = lerp(state.alive, ratio(live, tensors), weight)
    most_alive = maximum(state.most_alive, alive)
    # Units that a high rate has killed cause no jitter, so the signal alone would raise it further.
    # A trained part has its far lower ceiling instead.
    target = state.fresh * DYING * ratio(most_alive - alive, most_alive) - state.slack
    if run.step_size_is_known and run.step_size is not None:
        adam = (state.fresh * state.damped > 0) & (state.orthogonal == 0) & (jitter > 0)
        target = where(adam, _target_in_a_chase(state, signal, target, run), target)
    error = where(first, 0.0, clamp(-1.0, signal - target, 1.0))
    floor = maximum(state.relative_floor, FLOOR * state.relative_rate)
    # Weights that began at nothing show their size only by how far they travel.
    travelled = where((state.blank > 0) & (agreement > 0), sqrt(ratio(away, count)), 0.0)
    return state._replace(
        signal=signal,
        target=target,
        relative_rate=maximum(state.relative_rate * exp(steps * gain * error), floor),
        relative_floor=floor,
        size=maximum(state.size, travelled),
        measured_at=state.age,
        path=0.0,
        agreement=agreement,
        jitter=jitter,
        slope_left=where(first, 0.0, lerp(state.slope_left, slope_left, weight)),
        alive=alive,
        most_alive=most_alive,
        coherence=lerp(state.coherence, speed / speed_of_noise, weight),
    )


def _speed_of_noise(steps: Scalar, run: Run) -> Scalar:
    """How far so many of Adam's steps go on pure noise, over their number."""
    beta = run.momentum
    return sqrt(steps - 2 * beta * (1 - beta**steps) / (1 - beta**2)) / steps


def _bounded(state: DriftState, run: Run) -> tuple[Scalar, Scalar]:
    """The relative rate and its ceiling, for the step that comes."""
    if run.step_size_is_known:
        # While fresh weights give nonsense, steps point one way, and can flatten a body for good.
        coherence = where(state.measured_at == 0, 1 / _speed_of_noise(1.0, run), state.coherence)
        damping = maximum(1.0, state.damped * coherence)
    else:
        # The step size holds the coherence, and no allowance may lift a fresh ceiling.
        damping = where(state.fresh > 0, _allowance(state, run), 1.0)
    leeway = (1 + state.fresh * minimum(state.age + 1, HORIZON) / HORIZON) / damping
    reach = state.reach
    if run.step_size is None:
        # Steps that are too short point one way too, so damping a fresh body's would hold it down.
        reach = minimum(reach, state.sgd_reach * where(state.fresh > 0, damping, 1.0))
    # Orthogonal steps hide their coherence, and a generator that outruns its critic collapses.
    # Under a scheduler's warm-up the signal speaks of a lower rate, and would wind this one up.
    bold = (state.orthogonal > 0) & (run.clock.warm_up >= 1)
    top = where(bold, maximum(TOP, MUON_TOP * (1 - _chase(state))), TOP)
    ceiling = maximum(minimum(top, reach * leeway), state.inherited)
    starts = (state.age == 0) & (state.fresh > 0)
    return where(starts, minimum(state.relative_rate, reach), state.relative_rate), ceiling


def _gauge(
    state: DriftState, distance: Scalar, steps: Scalar, weight: Scalar, seen: Flag, run: Run
) -> DriftState:
    """Reads an optimizer's step size off the distance that the weights went."""
    weight = where(seen, weight, 0.0)
    # Pruning and the like move the weights too, and one such jump must not be remembered.
    expected = ratio(state.usual_distance, state.usual_path) * state.path
    plausible = where(expected > 0, minimum(distance, expected / FLOOR), distance)
    usual_distance = lerp(state.usual_distance, plausible, weight)
    usual_path = lerp(state.usual_path, state.path, weight)
    usual, newest = ratio(usual_distance, usual_path), ratio(distance, state.path)
    # Steps that are too long cancel, so only a single one shows their length.
    plausible = minimum(newest, maximum(state.stride, state.step_size) / FLOOR)
    single = lerp(state.stride, plausible, where(seen & (steps == 1), FLOOR, 0.0))
    warming = state.age <= _warm_up(run)
    longest = maximum(state.longest_stride, where(warming, 0.0, usual))
    # It rises at once. It falls by steps, since some optimizers hardly move at first, and only
    # so far, or else dead units and vanishing gradients would raise the rate without end.
    middling = _middling(run)
    least = maximum(single, FLOOR * longest) / middling
    # Later on, one odd step would set the rate for many.
    newest = where(steps == 1, where(warming, newest / middling, 0.0), newest)
    # Lower rates give shorter strides, which must not undo a decay.
    decay = where(warming, 1.0, _decay(state, run))
    fall = FLOOR ** where(decay < FLOOR, weight * decay, steps)
    step_size = maximum(maximum(usual, newest), maximum(least, state.step_size * fall))
    return state._replace(
        step_size=where(seen, step_size, state.step_size),
        stride=single,
        longest_stride=longest,
        usual_distance=usual_distance,
        usual_path=usual_path,
        was_held=0.0,
    )


def _middling(run: Run) -> float:
    """The geometric middle of the coherence that momentum allows."""
    return math.sqrt(math.sqrt((1 + run.momentum) / (1 - run.momentum)))


def _allowance(state: DriftState, run: Run) -> Scalar:
    """A measured step size holds a coherence, and the constants were found for Adam's own."""
    return sqrt(_middling(run)) / where(state.fresh > 0, run.memory, 1.0)


def pace(state: DriftState, squared_gradient: Scalar, run: Run) -> DriftState:
    age, warmed = state.age + 1, minimum(run.clock.warm_up, state.warmed + 1 / _warm_up(run))
    step_size, handed_over = state.step_size, state.handed_over
    size, usual, recent = state.size, state.usual_gradient, state.recent_gradient
    unit, decay = size, _decay(state, run)
    if run.step_size is None:
        # `recent` bounds the momentum, so that a spike cannot carry the weights off, and `usual`
        # keeps a vanishing gradient from raising the rate at once, or undoing the annealing.
        now = sqrt(ratio(squared_gradient, state.weights)) + run.l2 * size
        usual = lerp(usual, now, decay * TRAIL / (minimum(age, HORIZON) + TRAIL - 1))
        usual = where(state.handed_over > 0, now, usual)
        recent = lerp(recent, now, 1 - run.momentum)
        unit = (1 - run.momentum) * ratio(size, maximum(usual, recent))
    elif not run.step_size_is_known:
        guess = UNKNOWN_STEP_SIZE * maximum(1.0, sqrt(ratio(squared_gradient, state.weights)))
        step_size = where(step_size > 0, step_size, guess)
        unit, handed_over = _allowance(state, run) * size / step_size, 0.0
    inherited = ratio(handed_over, unit * warmed)
    wanted, ceiling = _bounded(state, run)
    relative = where(inherited > 0, inherited, minimum(wanted, ceiling))
    floor = where(state.age == 0, FLOOR * wanted, state.relative_floor)
    rate, allowed = relative * warmed * unit, relative * warmed * size * decay
    if not run.step_size_is_known:
        if run.weight_decay:  # in other units, a rate can be so high that this erases the weights
            rate = minimum(rate, 1 / (run.weight_decay * _warm_up(run)))
        allowed = run.applied(rate * catch_up(state, run.clock))
    paced = state._replace(
        rate=rate,
        step_size=step_size,
        ceiling=maximum(relative, ceiling) * unit,
        relative_rate=relative,
        relative_ceiling=ceiling,
        relative_floor=where(inherited > 0, FLOOR * inherited, floor),
        peak_factor=maximum(state.peak_factor, run.clock.factor),
        handed_over=0.0,
        inherited=maximum(state.inherited, inherited),
        age=age,
        path=state.path + state.last_step,
        last_step=allowed,
        warmed=warmed,
        exempt=where(warmed < 1, state.exempt, 0.0),
        usual_gradient=usual,
        recent_gradient=recent,
    )
    if run.adapting:
        return paced
    held = DriftState(*[where(state.exempt > 0, *pair) for pair in zip(paced, state, strict=True)])
    return held._replace(was_held=1.0)


def _chase(state: DriftState) -> Scalar:
    """1 while steps leave the slope as it was, as in a GAN; 0 with noise or overshoot."""
    return state.damped * clamp(0.0, (state.slope_left - CHASE[0]) / (CHASE[1] - CHASE[0]), 1.0)


def momentum_share(state: DriftState, run: Run) -> Scalar:
    """Momentum averages noise and overshoot. With neither it is lag, which makes a GAN spiral."""
    if run.min_lr == run.max_lr:  # the user has taken over
        return 1.0
    return where(_can_cut(state, run), 1 - _chase(state), 1.0)


def _can_cut(state: DriftState, run: Run) -> Flag:
    return run.momentum**state.age < NO_BIAS


def _target_in_a_chase(state: DriftState, signal: Scalar, target: Scalar, run: Run) -> Scalar:
    """Steps that keep going downhill and get nowhere are too long.

    Momentum alone does that at the start of a plateau, so until it can be cut the rate only waits.
    """
    early, late = (target + HEADWAY * maximum(0.0, state.slope_left - share) for share in SWING)
    return where(_can_cut(state, run), late, clamp(target, signal, early))


def catch_up(state: DriftState, clock: Clock) -> Scalar:
    """Undoes the decay from before the part had weights, which has all of its learning ahead."""
    peak = maximum(state.peak_factor, clock.factor)
    return where(peak > 0, ratio(1.0, peak), 1.0)


def _decay(state: DriftState, run: Run) -> Scalar:
    return run.clock.factor * catch_up(state, run.clock)


def _warm_up(run: Run) -> Scalar:
    return WARM_UP * sqrt(minimum(run.length, HORIZON))
