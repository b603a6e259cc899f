"""The rate of one part of the weights: a ceiling keeps it safe, and the signal tunes it below."""

from adlr.rules import Run
from adlr.rules.drift import chase, far, steepness, surge, tuned
from adlr.rules.drift.size import resize, shrinkage
from adlr.rules.drift.state import (
    DriftState,
    catch_up,
    decay_of,
    erasing_rate,
    pull,
    rms,
    warm_up_steps,
)
from adlr.rules.drift.step_size import UNKNOWN_STEP_SIZE, allowance, gauge
from adlr.tensors.scalars import (
    Scalar,
    choose,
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


def pace(state: DriftState, squared_gradient: Scalar, run: Run) -> DriftState:
    """Sets the rate of this step, in the optimizer's own units."""
    watched = surge.observe(steepness.track(state), squared_gradient, run)
    paced = _paced(watched, squared_gradient, run)
    if run.adapting:
        return paced
    return choose(state.exempt > 0, paced, state._replace(history_share=1.0))._replace(was_held=1.0)


def _paced(state: DriftState, squared_gradient: Scalar, run: Run) -> DriftState:
    age, warmed = state.age + 1, minimum(run.clock.warm_up, state.warmed + 1 / warm_up_steps(run))
    step_size, handed_over = state.step_size, state.handed_over
    size, kept = state.size, state.history_share
    usual, recent = kept * state.usual_gradient, kept * state.recent_gradient
    unit, decay = size, decay_of(state, run)
    if run.step_size is None:
        # `recent` bounds the momentum, so that a spike cannot carry the weights off, and `usual`
        # keeps a vanishing gradient from raising the rate at once, or undoing the annealing.
        now = rms(squared_gradient, state) + run.l2 * size
        weight = decay * tuned.TRAIL / (minimum(age, tuned.HORIZON) + tuned.TRAIL - 1)
        usual = lerp(usual, now, weight)
        usual = where(state.handed_over > 0, now, usual)
        recent = lerp(recent, now, 1 - run.momentum)
        unit = (1 - run.momentum) * ratio(size, maximum(usual, recent))
    elif not run.step_size_is_known:
        guess = UNKNOWN_STEP_SIZE * maximum(1.0, rms(squared_gradient, state))
        step_size = where(step_size > 0, step_size, guess)
        unit, handed_over = allowance(state, run) * size / step_size, 0.0
    inherited = ratio(handed_over, unit * warmed)
    wanted, ceiling = _bounded(state, run)
    relative = where(inherited > 0, inherited, minimum(wanted, ceiling))
    floor = where(state.age == 0, tuned.FLOOR * wanted, state.relative_floor)
    leap = run.clock.warm_up * ratio(state.leap, size)
    taken = maximum(chase.restrained(state, relative, run) * warmed, leap)
    rate, allowed = taken * unit, taken * size * decay
    if not run.step_size_is_known:
        if run.weight_decay:  # in other units, a rate can be so high that this erases the weights
            rate = minimum(rate, erasing_rate(state, run))
        allowed = run.applied(rate * catch_up(state, run.clock))
    shrunk = shrinkage(state, squared_gradient, run)
    return state._replace(
        rate=rate,
        step_size=step_size,
        first_squared_gradient=where(
            state.age == 0, squared_gradient, state.first_squared_gradient
        ),
        ceiling=maximum(maximum(relative, leap), ceiling) * unit,
        relative_rate=relative,
        relative_ceiling=ceiling,
        relative_floor=where(inherited > 0, tuned.FLOOR * inherited, floor),
        peak_factor=maximum(state.peak_factor, run.clock.factor),
        handed_over=0.0,
        inherited=maximum(state.inherited, inherited),
        age=age,
        path=state.path + state.last_step,
        last_step=allowed,
        shrinkage=shrunk,
        history_share=kept * shrunk / state.shrinkage,
        warmed=warmed,
        exempt=where(warmed < 1, state.exempt, 0.0),
        usual_gradient=usual,
        recent_gradient=recent,
    )


def advance(state: DriftState, sums: list[Scalar], run: Run) -> DriftState:
    """Takes in a measurement, and moves the relative rate by its signal."""
    along, uphill, bend, away, moved, gauged, count, steep_away, steep = sums[:9]
    live, tensors, heads_along, heads_uphill = sums[9:]
    first, age = state.measured_at == 0, minimum(state.age, tuned.HORIZON)
    steps, weight = maximum(1.0, state.age - state.measured_at), pull(state)

    spent = 1 - run.momentum**steps  # the share of the last measured gradient that has acted by now
    agreement = where(first, 0.0, lerp(state.agreement, 2 * along, weight))
    jitter = where(first, 0.0, lerp(state.jitter, bend / spent, weight))
    signal = where(jitter > 0, ratio(agreement, jitter), where(agreement < 0, -1.0, 1.0))
    slope_left = ratio(-uphill, maximum(magnitude(uphill), magnitude(bend - uphill)))
    usually_left = where(first, state.slope_left, lerp(state.slope_left, slope_left, weight))
    state = chase.observe(state._replace(slope_left=usually_left), steps, run)

    distance, speed_of_noise = sqrt(ratio(moved, gauged)), _speed_of_noise(steps, run)
    speed = where(first, 1.0, minimum(1.0, ratio(distance, state.path)))
    if not run.step_size_is_known:
        seen = (state.measured_at > 0) & (state.was_held == 0) & (state.path > 0) & (gauged > 0)
        state = gauge(state, distance / speed_of_noise, steps, weight, seen, run)

    gain = tuned.GAIN / (age + warm_up_steps(run)) * decay_of(state, run) * run.clock.warm_up
    if run.validated:  # a gentle body is slow only lest it memorise, which validation now catches
        gain = where((state.slack == 0) & (state.fresh == 0), gain / tuned.FLOOR**2, gain)
    alive = lerp(state.alive, ratio(live, tensors), weight)
    most_alive = maximum(state.most_alive, alive)
    # Units that a high rate has killed cause no jitter, so the signal alone would raise it further.
    # A trained part has its far lower ceiling instead.
    target = state.fresh * tuned.DYING * ratio(most_alive - alive, most_alive) - state.slack
    error = where(first, 0.0, clamp(-1.0, signal - target, 1.0))
    floor = maximum(state.relative_floor, tuned.FLOOR * state.relative_rate)
    distances = sqrt(ratio(away, count)), ratio(steep_away, steep)
    watching = state.has_heads > 0
    drops = where(watching, heads_along, along), -where(watching, heads_uphill, uphill)
    drops = where(first, 0.0, drops[0]), where(first, 0.0, drops[1])  # which may span a surge
    travel = far.Travel(*distances, *drops, slope_left, speed / speed_of_noise)
    state = far.observe(state._replace(agreement=agreement), travel)
    state = resize(state, travel, run)
    return state._replace(
        signal=signal,
        target=target,
        relative_rate=maximum(state.relative_rate * exp(steps * gain * error), floor),
        relative_floor=floor,
        measured_at=state.age,
        path=0.0,
        jitter=jitter,
        alive=alive,
        most_alive=most_alive,
        coherence=lerp(state.coherence, travel.coherence, weight),
    )


def _bounded(state: DriftState, run: Run) -> tuple[Scalar, Scalar]:
    """The relative rate and its ceiling, for the step that comes."""
    if run.step_size_is_known:
        # While fresh weights give nonsense, steps point one way, and can flatten a body for good.
        coherence = where(state.measured_at == 0, 1 / _speed_of_noise(1.0, run), state.coherence)
        damping = maximum(1.0, state.damped * coherence)
    else:
        # The step size holds the coherence, and no allowance may lift a fresh ceiling.
        damping = where(state.fresh > 0, allowance(state, run), 1.0)
    leeway = (1 + state.fresh * minimum(state.age + 1, tuned.HORIZON) / tuned.HORIZON) / damping
    reach = state.reach
    if run.step_size is None:
        # Steps that are too short point one way too, so damping a fresh body's would hold it down.
        reach = minimum(reach, state.sgd_reach * where(state.fresh > 0, damping, 1.0))
    # Under a scheduler's warm-up the signal speaks of a lower rate, and would wind Muon's up.
    top = where((state.orthogonal > 0) & (run.clock.warm_up >= 1), tuned.MUON_TOP, tuned.TOP)
    allowed = chase.ceiling_share(state, run) * minimum(top, reach * leeway)
    ceiling = maximum(allowed, state.inherited)
    starts = (state.age == 0) & (state.fresh > 0)
    return where(starts, minimum(state.relative_rate, reach), state.relative_rate), ceiling


def _speed_of_noise(steps: Scalar, run: Run) -> Scalar:
    """How far so many of Adam's steps go on pure noise, over their number."""
    beta = run.momentum
    return sqrt(steps - 2 * beta * (1 - beta**steps) / (1 - beta**2)) / steps
