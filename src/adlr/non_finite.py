"""A run whose gradients stay NaN or infinite learns nothing, and must say so."""

from collections.abc import Mapping

import torch
from torch import Tensor

from adlr import engine
from adlr.batches import Group
from adlr.ledger import KEY, Ledger, load
from adlr.rules import Rule
from adlr.shards import local

PATIENCE = 20  # skipped steps in a row
GPU_INTERVAL = 100  # steps between looks at that count, where a look waits for the device
ADVICE = "The weights are as they were before those steps. Check the loss and the data"


class NonFiniteGradientError(RuntimeError):
    """Gradients were NaN or infinite for many steps in a row."""


def require_progress(groups: list[Group], names: Mapping[Tensor, str], rule: Rule) -> None:
    ledger: Ledger = groups[0][KEY]
    if isinstance(clock := ledger["numbers"]["clock"], Tensor):
        if engine.is_recorded(clock.device):
            streak = load(ledger, "clock", rule, on_host=False).streak
            message = "adlr: gradients stay NaN or infinite; an eager step names the parameter"
            torch._assert_async(streak < PATIENCE, message)
            return
        if not engine.can_read(clock.device) and ledger["turn"] % GPU_INTERVAL:
            return
    if (streak := int(load(ledger, "clock", rule).streak)) < PATIENCE:
        return
    culprits = [
        _name(group, group_index, index, names)
        for group_index, group in enumerate(groups)
        for index, param in enumerate(group["params"])
        if param.grad is not None and not local(param.grad).float().norm().isfinite()
    ]
    # The last comes first in the backward pass, which carries a NaN on to the others.
    where = f"that of {culprits[-1]}" if culprits else "one on another rank"
    others = f" and {len(culprits) - 1} more" if len(culprits) > 1 else ""
    raise NonFiniteGradientError(
        f"{streak} steps in a row had a NaN or infinite gradient, now {where}{others}. {ADVICE}"
    )


def _name(group: Group, group_index: int, index: int, names: Mapping[Tensor, str]) -> str:
    param = group["params"][index]
    name = group["param_names"][index] if "param_names" in group else names.get(param)
    return name or f"parameter {index} of group {group_index} (shape {tuple(param.shape)})"
