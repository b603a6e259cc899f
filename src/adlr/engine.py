"""One step: a rule finds the rates, and a direction moves the weights by them."""

import math
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from adlr import shards
from adlr.averaging import update_averages
from adlr.batches import Batch, Group
from adlr.directions import Direction
from adlr.ledger import KEY, Ledger, load, move, store
from adlr.reductions import squared_gradient
from adlr.rules import Rule, Run
from adlr.scalars import Scalar, clamp, maximum, minimum, ratio, read, where
from adlr.schedule import Clock, run_length, tick


def take_step(
    groups: list[Group],
    batches: list[Batch] | None,
    rule: Rule,
    direction: Direction,
    shard_group: dist.ProcessGroup | None,
) -> bool:
    """Returns False, having changed nothing, if `batches` is None on any rank."""
    if not (batches or shard_group):  # a rank with no gradient must still join the others
        return batches is not None
    ledger: Ledger = groups[0][KEY]
    device = batches[0].params[0].device if batches else device_of(groups)
    on_host = shard_group is not None or can_read(device)
    if not (on_host or torch.compiler.is_compiling()):
        move(ledger, rule, device)
        on_host = ledger["turn"] == 0  # so that only a step that is taken ends the start
    before = load(ledger, "clock", rule, on_host)
    states = {name: load(ledger, name, rule, on_host) for name in active_parts(ledger, rule)}
    top_lr = fastest_lr(groups, on_host)
    clock = tick(before, top_lr, ledger["total_steps"])
    work = []
    for batch in batches or []:
        name = rule.parts[batch.part]
        share = ratio(_lr(batch.group, on_host), top_lr * ledger["top_share"][name])
        work.append((batch, name, minimum(1.0, share)))

    # A recorded step runs no Python when it is replayed, so it always measures, then masks.
    recorded = is_recorded(device)
    step = clock.step if recorded else ledger["turn"] + 1
    due = ledger["adapt"] and rule.due(step - ledger["admitted"])
    width = 1 if due is False else 1 + rule.sums
    offsets = {name: index * width for index, name in enumerate(states)}
    terms: list[tuple[Tensor | None, int, Tensor]] = []
    for batch, name, share in work:
        sums = squared_gradient(batch)
        if due is not False:
            sums = torch.cat([sums, rule.measure(batch, share, direction)])
        terms.append((batch.params[0], offsets[name], sums))
    length = width * len(states)
    if batches is None:
        terms.append((None, length, torch.ones(1)))
    totals = read(shards.total(terms, length + bool(shard_group), device, shard_group), on_host)
    if shard_group and totals.pop():
        return False

    checksum = sum(totals)
    finite = (-math.inf < checksum) & (checksum < math.inf)
    valid = finite & (sum(totals[::width]) > 0)  # all-zero gradients are no step either
    if valid is not True:
        lost = where(finite, 0.0, 1.0)
        skipped = before._replace(skipped=before.skipped + lost, streak=before.streak + lost)
        store(ledger, "clock", skipped)
        if valid is False:
            return True
    store(ledger, "clock", clock, valid)
    if not recorded:
        ledger["turn"] += 1

    traits = direction.step_size, direction.momentum(groups[0]), direction.l2(groups[0])
    run = Run(clock, run_length(clock, ledger["total_steps"]), ledger["adapt"], *traits)
    for name, state in states.items():
        squared, *measured = totals[offsets[name] : offsets[name] + width]
        moving = valid & (squared > 0)  # a part that is frozen again keeps its rate
        new = state
        if due is not False:
            new = rule.advance(state, measured, run)
            new = new._replace(rate=minimum(new.rate, ledger["max_lr"]))
            for batch in [batch for batch, part, _ in work if part == name]:
                rule.remember(batch, new, direction, moving & due)
            if due is not True:
                new = rule.State(*[where(due, a, b) for a, b in zip(new, state, strict=True)])
        store(ledger, name, rule.pace(new, squared, run), moving)
        if not rule.lags:
            states[name] = load(ledger, name, rule, on_host)

    rates = {name: applied_rate(ledger, rule, state, clock) for name, state in states.items()}
    for batch, name, share in work:
        direction.update(batch, rates[name] * share, valid)
        if ledger["average"]:
            update_averages(batch, clock.step, valid)
    return True


def active_parts(ledger: Ledger, rule: Rule) -> list[str]:
    return [name for name in rule.parts if ledger["tensors"][name]]


def applied_rate(ledger: Ledger, rule: Rule, state: Any, clock: Clock) -> Scalar:
    floor = ledger["min_lr"] * minimum(1.0, clock.warmth)
    return clamp(floor, rule.rate(state, clock), ledger["max_lr"]) * clock.factor


def fastest_lr(groups: list[Group], on_host: bool = True) -> Scalar:
    return reduce(maximum, [_lr(group, on_host) for group in groups])


def device_of(groups: list[Group]) -> torch.device:
    params: list[Tensor] = [param for group in groups for param in group["params"]]
    return next((param for param in params if param.grad is not None), params[0]).device


def is_recorded(device: torch.device) -> bool:
    return torch.compiler.is_compiling() or (
        device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    )


def _lr(group: Group, on_host: bool) -> Scalar:
    lr = group["lr"]
    return lr.double().reshape(()) if isinstance(lr, Tensor) and not on_host else float(lr)


def can_read(device: torch.device) -> bool:
    return device.type != "cuda" and not torch.compiler.is_compiling()
