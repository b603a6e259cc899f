"""Saved state of earlier formats and of plain optimizers, brought up to date."""

from collections.abc import Mapping
from typing import Any, cast

from torch.optim.optimizer import StateDict

from adlr.rules import Rule
from adlr.schedule import Clock, announced_lr
from adlr.state.shared import FORMAT, SharedState, new_shared_state

# Format 1 kept its numbers by position.
CLOCK_1 = "first_lr step peak_lr annealing scheduled factor applied skipped"
DRIFT_1 = "rate signal floor ceiling"
SETTINGS_1 = "total_steps min_lr max_lr average adapt"


def upgrade(saved: Any, rule: Rule) -> SharedState:
    """The shared state in today's format.

    Format 1 has no parts and not all of the rule's buffers, so the next step makes them.
    """
    if saved["format"] == FORMAT:
        return _completed(saved, rule)
    old = dict(zip(CLOCK_1.split(), saved["clock"].tolist(), strict=True))
    kept = {name: value for name, value in old.items() if name in Clock._fields}
    clock = Clock(**kept, warm_up=min(1.0, old["peak_lr"] / old["first_lr"]))
    numbers = saved["numbers"].tolist()
    if rule.starts_at_lr:
        state = rule.State(*numbers)
    else:
        drift = dict(zip(DRIFT_1.split(), numbers, strict=False))
        state = rule.handed(min(drift["rate"], drift["ceiling"]))._replace(signal=drift["signal"])
    shared = _resumed(saved["optimizer"], rule, clock, state)
    settings: Any = {name: saved[name] for name in SETTINGS_1.split()}
    shared.update(settings)
    shared["options"] = {k: v for k, v in saved.get("options", {}).items() if hasattr(rule, k)}
    return shared


def _completed(saved: Any, rule: Rule) -> SharedState:
    """Format 2 has gained fields and parts, which begin as in a new run."""
    new: Any = new_shared_state(saved["optimizer"], rule, 0.0)
    numbers = {name: _renewed(part) for name, part in saved["numbers"].items()}
    by_part = {name: new[name] | saved[name] for name in ("tensors", "top_share")}
    return cast(SharedState, new | saved | by_part | {"numbers": new["numbers"] | numbers})


def _renewed(numbers: Any) -> Any:
    """Format 2 once had a fixed `target`, `one_head`, and numbers that are now worked out."""
    if not isinstance(numbers, dict):
        return numbers
    renewed = {k: v for k, v in numbers.items() if k not in ("pull", "apart", "one_head")}
    if "pull" in numbers:
        renewed["slack"] = -numbers["target"]
    if "one_head" in numbers and numbers["weights"]:  # none was split off, so none will leave
        renewed["has_heads"] = 1 - numbers["one_head"]
    if "early_steepness" in numbers:  # its least was not kept at first
        renewed.setdefault("least_steepness", numbers["early_steepness"])
    return renewed


def from_plain_optimizer(
    saved: StateDict, defaults: Mapping[str, Any], name: str, rule: Rule
) -> SharedState:
    """The shared state that goes on from a run without adlr, at its rate and from its step."""
    groups = saved.get("param_groups", [])
    settings = {key for key, value in defaults.items() if not isinstance(value, bool | None)}
    if rule.starts_at_lr or not (groups and all(settings <= group.keys() for group in groups)):
        raise ValueError(
            f"this state was not saved by an adlr optimizer, nor by the one that {name} replaces"
        )
    lr = max(float(group["lr"]) for group in groups)
    peak = max(lr, *(float(announced_lr(group)) for group in groups))
    if not peak:
        raise ValueError("this state has an lr of 0 in every group, so no rate to go on from")
    states = [state for state in saved["state"].values() if isinstance(state, dict) and state]
    counts = [float(holder["step"]) for holder in (*states, *groups) if "step" in holder]
    if not (step := max(counts, default=float(bool(states) or lr < peak))):
        return new_shared_state(name, rule, peak)
    return _resumed(name, rule, Clock(peak, step, peak, 1.0, lr / peak), rule.handed(peak))


def _resumed(name: str, rule: Rule, clock: Clock, state: Any) -> SharedState:
    shared = new_shared_state(name, rule, float(clock.first_lr))
    shared["host_step"] = int(clock.step)
    shared["numbers"] = {"clock": clock._asdict()}
    shared["numbers"].update({part: state._asdict() for part in rule.parts})
    return shared
