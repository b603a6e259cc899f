"""What an optimizer is doing, in numbers and in words."""

import math
from typing import Any

from adlr.rules import Rule
from adlr.schedule import annealing, applied_rate, read_lrs, schedule_level, tick
from adlr.state.shared import SharedState, active_parts, load
from adlr.tensors.buckets import Group


def numbers(groups: list[Group], shared: SharedState, rule: Rule) -> dict[str, float]:
    """For the part that has the most tensors."""
    part = max(rule.parts, key=shared["tensors"].__getitem__)
    state, clock = load(shared, part, rule), load(shared, "clock", rule)
    ceiling = min(getattr(state, "ceiling", math.inf), shared["max_lr"])
    return {
        "lr": _rate(groups, shared, rule, state),
        "ceiling": max(ceiling, shared["min_lr"]),
        "signal": state.signal,
        "target": getattr(state, "target", 0.0),
        "skipped": int(clock.skipped),
    }


def words(groups: list[Group], shared: SharedState, rule: Rule) -> str:
    clock, total = load(shared, "clock", rule), shared["total_steps"]
    title = f"{shared['optimizer']} with the {rule.name} rule"
    if not clock.step:
        return f"{title} has taken no step yet. It examines the weights at its first."
    lines = [f"{title}, after step {clock.step:,.0f}{f' of {total:,}' if total else ''}."]
    states, merged, _ = active_parts(shared, rule)
    for part, state in states.items():
        what, why = rule.describe(part, state, clock)
        if rule.rate(state, clock) >= shared["max_lr"]:
            why = "max_lr sets it"
        elif rule.rate(state, clock) < shared["min_lr"]:
            why = "min_lr sets it"
        elif not shared["adapt"]:
            why = "set_adapting holds it"
        rate = _rate(groups, shared, rule, state)
        count = sum(n for name, n in shared["tensors"].items() if merged.get(name, name) == part)
        lines.append(f"{what} ({count} tensor{'s' * (count != 1)}) move at {rate:.2g}: {why}.")
    if clock.factor < 1:
        cause = "Annealing" if clock.factor == annealing(clock.step, total) else "The scheduler"
        cause = "The validation loss" if clock.factor == clock.plateau else cause
        lines.append(f"{cause} has brought the rate down to {clock.factor:.1%}.")
    if (best := shared["best"])["loss"] < math.inf:
        lines.append(f"The best validation loss, {best['loss']:.4g}, was at step {best['step']:,}.")
    if clock.skipped:
        lines.append(f"Steps skipped for NaN or infinite gradients: {clock.skipped:,.0f}.")
    return "\n".join(lines)


def _rate(groups: list[Group], shared: SharedState, rule: Rule, state: Any) -> float:
    clock, lrs = load(shared, "clock", rule), read_lrs(groups)
    level = float(schedule_level(clock, groups, lrs))
    if rule.holds_next_rate:
        clock, _ = tick(clock, groups, lrs, shared["total_steps"])
    rate = applied_rate(rule.rate(state, clock), clock, shared["min_lr"], shared["max_lr"])
    return float(rate) * (max(map(float, lrs)) / level if level else 1.0)
