"""The multiplier on the rule's rate: built-in annealing, and what a scheduler does to `lr`."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from adlr.tensors.buckets import Group
from adlr.tensors.scalars import Flag, Scalar, clamp, maximum, minimum, ratio, where

HOLD = 0.25  # the part of `total_steps` before the annealing starts
TRICKLE = 0.05  # the multiplier past `total_steps`, and after a long plateau
OPEN_END = (1_000, 10)  # with no sign of an end, a run lasts 1,000 steps or 10 times its age
FIRST_LR = "first_lr"  # a group's key for the `lr` that it came with


class Clock(NamedTuple):
    """Where the run stands."""

    first_lr: Scalar  # the largest `lr` at construction, n0
    step: Scalar = 0.0
    peak_lr: Scalar = 0.0  # the largest `lr` at any step
    warm_up: Scalar = 0.0  # how far a scheduler's warm-up has come, from 0 to 1
    factor: Scalar = 1.0  # the decay, ours or a scheduler's, from 1 to 0
    skipped: Scalar = 0.0  # steps with a gradient that was not finite,
    streak: Scalar = 0.0  # and how many of them came since the last step that was taken
    plateau: Scalar = 1.0  # the decay that the last validation loss calls for


def read_lrs(groups: list[Group], device: torch.device | None = None) -> list[Scalar]:
    """Each group's `lr` as a float, but for tensors if there is a device to compute on."""
    return [_scalar(group["lr"], device) for group in groups]


def tick(
    clock: Clock, groups: list[Group], lrs: list[Scalar], total_steps: int | None
) -> tuple[Clock, Scalar]:
    """The clock of the next step, and the `lr` of a group that takes the whole rate then."""
    step, level = clock.step + 1, schedule_level(clock, groups, lrs)
    peak_lr = maximum(clock.peak_lr, level)
    # A warm-up lasts while `lr` rises, so a schedule of any scale comes to its full rate.
    rising = ((level > clock.peak_lr) | (peak_lr == 0)) & (clock.warm_up < 1)
    device = level.device if isinstance(level, Tensor) else None
    announced = reduce(maximum, [announced_lr(group, device) for group in groups])
    warm_up = where(rising, minimum(1.0, ratio(peak_lr, announced)), 1.0)
    # The lowest decay holds. They never multiply.
    factor = minimum(minimum(annealing(step, total_steps), ratio(level, peak_lr)), clock.plateau)
    ticked = clock._replace(step=step, peak_lr=peak_lr, warm_up=warm_up, factor=factor, streak=0.0)
    return ticked, level


def schedule_level(clock: Clock, groups: list[Group], lrs: list[Scalar]) -> Scalar:
    """The largest `lr`, as it would be if no group had been stopped or removed."""
    fastest = reduce(maximum, lrs)
    running = [where(lr > 0, g.get(FIRST_LR, 0.0), 0.0) for g, lr in zip(groups, lrs, strict=True)]
    left = minimum(1.0, reduce(maximum, running) / clock.first_lr)
    return maximum(fastest, minimum(ratio(fastest, left), clock.peak_lr))


def announced_lr(group: Group, device: torch.device | None = None) -> Scalar:
    """The `lr` that a warm-up is heading for: `OneCycleLR` and the other schedulers note it."""
    noted = [group[key] for key in ("max_lr", "initial_lr", FIRST_LR) if key in group]
    return _scalar(noted[0], device) if noted else 0.0


def note_first_lr(group: Group) -> None:
    group.setdefault(FIRST_LR, float(group["initial_lr" if "initial_lr" in group else "lr"]))


def applied_rate(rate: Scalar, clock: Clock, min_lr: float, max_lr: float) -> Scalar:
    """A rule's rate within the user's bounds, and after the decay."""
    return clamp(min_lr * clock.warm_up, rate, max_lr) * clock.factor


def count_skip(clock: Clock, finite: Flag) -> Clock:
    lost = where(finite, 0.0, 1.0)  # all-zero gradients are no step, but no loss either
    return clock._replace(skipped=clock.skipped + lost, streak=clock.streak + lost)


def run_length(clock: Clock, total_steps: int | None) -> Scalar:
    """`total_steps`, or else a guess, which is exact for a short linear decay."""
    if total_steps is not None:
        return total_steps
    open_ended = maximum(OPEN_END[0], OPEN_END[1] * clock.step)
    decayed = 1 - clock.factor
    return where(decayed * open_ended > clock.step, ratio(clock.step, decayed), open_ended)


def annealing(step: Scalar, total_steps: int | None) -> Scalar:
    if total_steps is None:
        return 1.0
    left = (total_steps + 1 - step) / ((1 - HOLD) * total_steps)
    return where(step > total_steps, TRICKLE, minimum(1.0, left))


def plateau_decay(since: Scalar, step: Scalar) -> Scalar:
    """`(since / step)²` while a validation loss does not improve, however often checked."""
    return where(step > since, maximum(TRICKLE, ratio(since, step) ** 2), 1.0)


def _scalar(lr: Scalar, device: torch.device | None) -> Scalar:
    if isinstance(lr, Tensor) and device is not None:
        return lr.to(device, torch.float64, non_blocking=device.type == "cuda").reshape(())
    return float(lr)
