"""What a user must be told: gradients that stay non-finite, and settings that mislead."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from adlr.rules import Rule
from adlr.schedule import FIRST_LR, TRICKLE
from adlr.state.shared import SharedState, load
from adlr.tensors import hardware
from adlr.tensors.buckets import Group
from adlr.tensors.reductions import entries
from adlr.tensors.shards import local

PATIENCE = 20  # skipped steps in a row
GPU_INTERVAL = 100  # steps between looks at the clock, where a look waits for the device
ADVICE = "The weights are as they were before those steps. Check the loss and the data"


class NonFiniteGradientError(RuntimeError):
    """Gradients were NaN or infinite for many steps in a row."""


class Notice(UserWarning):
    """A setting does not do what it may seem to. Each is given once for an optimizer."""


def say_lr_is_no_rate(groups: list[Group], usual_lr: object, said: set[str]) -> None:
    if (lr := max(float(group["lr"]) for group in groups)) != usual_lr:
        message = (
            f"lr={lr:g} is not the learning rate: adlr finds that by itself, and reads lr only "
            "for its ratios between groups and over time. To bound the rate, pass max_lr or min_lr"
        )
        _say_once("lr", message, said)


def review(
    groups: list[Group],
    shared: SharedState,
    rule: Rule,
    uncounted: bool,
    names: Mapping[Tensor, str],
    said: set[str],
) -> None:
    """Looks at the run after a step, which is `uncounted` while its sums are on their way."""
    numbers, total = shared["numbers"]["clock"], shared["total_steps"]
    if isinstance(numbers, Tensor) and hardware.is_recorded(numbers.device):
        streak = load(shared, "clock", rule, on_host=False).streak
        message = "adlr: gradients stay NaN or infinite; an eager step names the parameter"
        torch._assert_async(streak < PATIENCE, message)
        return
    step = shared["host_step"] + uncounted
    if step == 2 and not total:
        untouched = ["initial_lr" not in g and float(g["lr"]) == g.get(FIRST_LR) for g in groups]
        if all(untouched):
            say_no_end(shared, rule, said)
    waits = isinstance(numbers, Tensor) and not hardware.can_read(numbers.device)
    if waits and step % GPU_INTERVAL and step != (total or -1) + 1:
        return
    clock = load(shared, "clock", rule)
    shared["host_step"] = int(clock.step)  # the host does not see which steps a GPU skips
    if clock.streak >= PATIENCE:
        raise NonFiniteGradientError(
            f"{clock.streak:.0f} steps in a row had a NaN or infinite gradient, "
            f"now {_culprits(groups, names)}. {ADVICE}"
        )
    if total and clock.step + uncounted > total:
        message = f"this step is past total_steps={total}: training goes on at {TRICKLE:.0%} "
        _say_once("past the end", f"{message}of the rate at most", said)


def say_no_end(shared: SharedState, rule: Rule, said: set[str]) -> None:
    """For a run whose `lr` will not decay."""
    if not (shared["total_steps"] or shared["average"] or shared["keep_best"] or rule.starts_at_lr):
        message = (
            "adlr was given no end for this run, so it neither anneals nor averages, and the loss "
            "stays higher. Pass total_steps, or use a scheduler that decays, or pass average=True"
        )
        _say_once("no end", message, said)


def say_best_is_gone() -> None:
    message = (
        "adlr starts anew to look for the best weights, since those that it kept no longer fit the "
        "model or were not loaded. For torch.distributed.checkpoint to load them, build the "
        "optimizer with keep_best=True"
    )
    _say(message)


def say_steps_are_unchecked(count: int) -> None:
    message = (
        f"load_best drops the last {count:,} steps, which were not validated although the loss was "
        "still falling. Call validate after the last step"
    )
    _say(message)


def _say_once(topic: str, message: str, said: set[str]) -> None:
    if topic not in said:
        said.add(topic)
        _say(message)


def _say(message: str) -> None:
    """It points at the user's own line."""
    libraries = tuple(f"{Path(file).parent}{os.sep}" for file in (__file__, torch.__file__))
    warnings.warn(message, Notice, skip_file_prefixes=libraries)


def _culprits(groups: list[Group], names: Mapping[Tensor, str]) -> str:
    culprits = [
        _name(group, group_index, index, names)
        for group_index, group in enumerate(groups)
        for index, param in enumerate(group["params"])
        if param.grad is not None and not entries(local(param.grad)).float().norm().isfinite()
    ]
    # The last comes first in the backward pass, which carries a NaN on to the others.
    where = f"that of {culprits[-1]}" if culprits else "one on another rank"
    return where + (f" and {len(culprits) - 1} more" if len(culprits) > 1 else "")


def _name(group: Group, group_index: int, index: int, names: Mapping[Tensor, str]) -> str:
    param = group["params"][index]
    name = group["param_names"][index] if "param_names" in group else names.get(param)
    return name or f"parameter {index} of group {group_index} (shape {tuple(param.shape)})"
