"""What an optimizer is doing, in numbers and in words."""

import math
from typing import Any

from adlr.batches import Group
from adlr.engine import active_parts, applied_rate, fastest_lr
from adlr.ledger import Ledger, load
from adlr.rules import Rule
from adlr.schedule import tick


def numbers(groups: list[Group], ledger: Ledger, rule: Rule) -> dict[str, float]:
    """For the part that has the most tensors."""
    part = max(rule.parts, key=ledger["tensors"].__getitem__)
    state, clock = load(ledger, part, rule), load(ledger, "clock", rule)
    ceiling = min(getattr(state, "ceiling", math.inf), ledger["max_lr"])
    return {
        "lr": _rate(groups, ledger, rule, state),
        "ceiling": max(ceiling, ledger["min_lr"]),
        "signal": state.signal,
        "target": getattr(state, "target", 0.0),
        "skipped": int(clock.skipped),
    }


def words(groups: list[Group], ledger: Ledger, rule: Rule) -> str:
    clock, total = load(ledger, "clock", rule), ledger["total_steps"]
    title = f"{ledger['optimizer']} with the {rule.name} rule"
    if not clock.step:
        return f"{title} has taken no step yet. It examines the weights at its first."
    lines = [f"{title}, after step {clock.step:,.0f}{f' of {total:,}' if total else ''}."]
    for part in active_parts(ledger, rule):
        state = load(ledger, part, rule)
        what, why = rule.describe(part, state, clock)
        if rule.rate(state, clock) >= ledger["max_lr"]:
            why = "max_lr sets it"
        elif rule.rate(state, clock) < ledger["min_lr"]:
            why = "min_lr sets it"
        elif not ledger["adapt"]:
            why = "set_adapting holds it"
        rate, count = _rate(groups, ledger, rule, state), ledger["tensors"][part]
        lines.append(f"{what} ({count} tensor{'s' * (count != 1)}) move at {rate:.2g}: {why}.")
    if clock.factor < 1:
        cause = "The scheduler" if clock.scheduled else "Annealing"
        lines.append(f"{cause} has brought the rate down to {clock.factor:.0%}.")
    if clock.skipped:
        lines.append(f"Steps skipped for NaN or infinite gradients: {clock.skipped:,.0f}.")
    return "\n".join(lines)


def _rate(groups: list[Group], ledger: Ledger, rule: Rule, state: Any) -> float:
    clock = load(ledger, "clock", rule)
    if rule.lags:
        clock = tick(clock, fastest_lr(groups), ledger["total_steps"])
    return float(applied_rate(ledger, rule, state, clock))
