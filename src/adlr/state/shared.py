"""The state that all parameters share, and its saved format.

It lives in `param_groups[0]["adlr"]`. Anywhere in `state` it would be cast to the weights' dtype
on loading, or break distributed checkpoints.
"""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from adlr.directions import Direction
from adlr.rules import Rule, Run
from adlr.schedule import Clock, run_length
from adlr.state.best import Best, none_yet
from adlr.tensors.buckets import Group
from adlr.tensors.scalars import Flag, read, write

KEY = "adlr"
FORMAT = 2

# Python numbers by name. For a step that is capturable or compiled, one float64 tensor.
type Numbers = dict[str, float] | Tensor


class SharedState(TypedDict):
    format: int
    optimizer: str
    rule: str
    options: dict[str, Any]  # the rule's
    total_steps: int | None
    min_lr: float
    max_lr: float
    average: bool
    averaged_since: int  # the step after which the average began
    keep_best: bool
    best: Best
    adapt: bool
    sort_anew: bool  # whether the saved parts go against the constructor's `pretrained`
    host_step: int  # the host's count of steps: it times measurements without a read from the GPU
    admitted: int  # the step after which parameters last joined
    weights: int  # how many have state, on all ranks
    tensors: dict[str, int]  # how many parameters each of the rule's parts has, on all ranks
    top_share: dict[str, float]  # of the largest `lr`: a group with that much has its part's rate
    numbers: dict[str, Numbers]  # `schedule.Clock` under "clock", and the rule's state by part


def new_shared_state(optimizer: str, rule: Rule, first_lr: float) -> SharedState:
    return SharedState(
        format=FORMAT,
        optimizer=optimizer,
        rule=rule.name,
        options=asdict(rule),
        total_steps=None,
        min_lr=0.0,
        max_lr=math.inf,
        average=False,
        averaged_since=0,
        keep_best=False,
        best=none_yet(),
        adapt=True,
        sort_anew=False,
        host_step=0,
        admitted=0,
        weights=0,
        tensors=dict.fromkeys(rule.parts, 0),
        top_share=dict.fromkeys(rule.parts, 1.0),
        numbers={
            "clock": Clock(first_lr)._asdict(),
            **{part: rule.start(first_lr)._asdict() for part in rule.parts},
        },
    )


def override(shared: SharedState, given: Mapping[str, Any], rule: Rule) -> None:
    """Puts the options that a user gave in place of the saved ones."""
    if given.get("average") and not shared["average"]:
        shared["averaged_since"] = int(load(shared, "clock", rule).step)
    shared["average"] = bool(given.get("average", shared["average"]))
    shared["keep_best"] |= bool(given.get("keep_best"))
    shared["total_steps"] = given.get("total_steps", shared["total_steps"])
    shared["max_lr"] = float(given.get("max_lr", max(shared["max_lr"], given.get("min_lr", 0))))
    shared["min_lr"] = float(given.get("min_lr", min(shared["min_lr"], shared["max_lr"])))


class Parts(NamedTuple):
    """The parts that have weights. One that is known to follow its leader is merged into it."""

    states: dict[str, Any]  # the rule's, for those that are not merged
    merged: dict[str, str]  # the others, with their leaders
    following: dict[str, Tensor]  # for those of which only the device knows whether they follow


def active_parts(shared: SharedState, rule: Rule, on_host: bool = True) -> Parts:
    parts = Parts({}, {}, {})
    for name in [name for name in rule.parts if shared["tensors"][name]]:
        state, leader = load(shared, name, rule, on_host), rule.leaders.get(name, "")
        follows = leader in parts.states and rule.follows(state, parts.states[leader])
        if isinstance(follows, Tensor):
            parts.following[name] = follows
        elif follows:
            parts.merged[name] = leader
            continue
        parts.states[name] = state
    return parts


def run_of(shared: SharedState, clock: Clock, direction: Direction, groups: list[Group]) -> Run:
    return Run(
        clock,
        run_length(clock, shared["total_steps"]),
        shared["adapt"],
        shared["keep_best"],
        shared["min_lr"],
        shared["max_lr"],
        direction.step_size,
        direction.step_size_is_known,
        direction.adam_like,
        direction.momentum(groups[0]),
        direction.memory(groups[0]),
        direction.l2(groups[0]),
        max([float(group.get("weight_decay") or 0) for group in groups]),
    )


def load(shared: SharedState, name: str, rule: Rule, on_host: bool = True) -> Any:
    """The clock, or the state of the part with this name."""
    numbers, kind = shared["numbers"][name], Clock if name == "clock" else rule.State
    return kind(*read(numbers, on_host)) if isinstance(numbers, Tensor) else kind(**numbers)


def store(shared: SharedState, name: str, values: Any, valid: Flag = True) -> None:
    if isinstance(numbers := shared["numbers"][name], Tensor):
        write(numbers, values, valid)
    elif valid:
        shared["numbers"][name] = values._asdict()


def move(shared: SharedState, rule: Rule, device: torch.device) -> None:
    """Puts the numbers into tensors on this device."""
    for name, numbers in shared["numbers"].items():
        if not (isinstance(numbers, Tensor) and numbers.device == device):
            values = load(shared, name, rule)
            shared["numbers"][name] = torch.tensor(values, dtype=torch.float64, device=device)


def saved_form(shared: SharedState, rule: Rule) -> SharedState:
    numbers = {name: load(shared, name, rule)._asdict() for name in shared["numbers"]}
    saved = shared.copy()
    saved["numbers"] = numbers
    return deepcopy(saved)


def require_match(saved: Mapping[str, Any], optimizer: str, rule: str) -> None:
    if saved["format"] > FORMAT:
        raise ValueError(
            f"this state has format {saved['format']}, and this version of adlr reads "
            f"formats up to {FORMAT}: upgrade adlr"
        )
    if (saved["optimizer"], saved["rule"]) != (optimizer, rule):
        raise ValueError(
            f"this state is from {saved['optimizer']} with the {saved['rule']} rule, "
            f"not from {optimizer} with the {rule} rule"
        )
