"""One step: a rule finds the rate, and a direction moves the weights by it."""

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
from adlr.ledger import KEY, Ledger
from adlr.reductions import gradient_size
from adlr.rules import Rule
from adlr.scalars import Scalar, clamp, maximum, minimum, ratio, read, where, write
from adlr.schedule import Clock, run_length, tick


def take_step(
    groups: list[Group],
    batches: list[Batch],
    rule: Rule,
    direction: Direction,
    shard_group: dist.ProcessGroup | None,
) -> None:
    ledger: Ledger = groups[0][KEY]
    device = (batches[0].params if batches else _all_params(groups))[0].device
    on_host = _can_read(device)
    _move(ledger, device if device.type == "cuda" else torch.device("cpu"))
    before, state = unpack(ledger, rule, on_host)
    top_lr = fastest_lr(groups, on_host)
    clock = tick(before, top_lr, ledger["total_steps"])
    shares = [ratio(_lr(batch.group, on_host), top_lr) for batch in batches]

    # A recorded step runs no Python when it is replayed, so it always measures, then masks.
    recorded = torch.compiler.is_compiling() or (
        device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    )
    due = ledger["adapt"] and rule.due(clock.step if recorded else ledger["turn"] + 1)
    parts = [gradient_size(batch) for batch in batches]
    if due is not False:
        parts = [
            torch.cat([size, rule.measure(batch, share, direction)])
            for size, batch, share in zip(parts, batches, shares, strict=True)
        ]
    width = 1 if due is False else 1 + rule.sums
    total = shards.total([batch.params[0] for batch in batches], parts, width, device, shard_group)
    size, *sums = read(total, on_host)

    checksum = sum(sums, size)
    finite = (-math.inf < checksum) & (checksum < math.inf)
    valid = finite & (size > 0)  # all-zero gradients are no step either
    if valid is not True:
        skipped = before.skipped + where(finite, 0.0, 1.0)
        always = valid | True  # a tensor if `valid` is one, so that nothing is read on the host
        write(ledger["clock"], before._replace(skipped=skipped), always)
        if valid is False:
            return

    used = state
    if due is not False:
        advanced = rule.advance(state, sums, clock, run_length(clock, ledger["total_steps"]))
        advanced = advanced._replace(rate=minimum(advanced.rate, ledger["max_lr"]))
        write(ledger["numbers"], advanced, valid & due)
        for batch in batches:
            rule.remember(batch, advanced, direction, valid & due)
        if not rule.lags:
            used = unpack(ledger, rule, on_host)[1]
    applied = applied_rate(ledger, rule, used, clock)
    write(ledger["clock"], clock._replace(applied=applied), valid)
    if not recorded:
        ledger["turn"] += 1

    for batch, share in zip(batches, shares, strict=True):
        direction.update(batch, applied * share, valid)
        if ledger["average"]:
            update_averages(batch, clock.step, valid)


def unpack(ledger: Ledger, rule: Rule, on_host: bool = True) -> tuple[Clock, Any]:
    return Clock(*read(ledger["clock"], on_host)), rule.State(*read(ledger["numbers"], on_host))


def applied_rate(ledger: Ledger, rule: Rule, state: Any, clock: Clock) -> Scalar:
    floor = ledger["min_lr"] * minimum(1.0, clock.warmth)
    return clamp(floor, rule.rate(state, clock), ledger["max_lr"]) * clock.factor


def fastest_lr(groups: list[Group], on_host: bool = True) -> Scalar:
    return reduce(maximum, [_lr(group, on_host) for group in groups])


def _lr(group: Group, on_host: bool) -> Scalar:
    lr = group["lr"]
    return lr.double().reshape(()) if isinstance(lr, Tensor) and not on_host else float(lr)


def _can_read(device: torch.device) -> bool:
    return device.type != "cuda" and not torch.compiler.is_compiling()


def _move(ledger: Ledger, device: torch.device) -> None:
    if ledger["clock"].device != device:
        ledger["clock"], ledger["numbers"] = (
            ledger["clock"].to(device),
            ledger["numbers"].to(device),
        )


def _all_params(groups: list[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]
