"""The keywords that hold for a whole optimizer, and what a group may hold."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, TypedDict

import torch.distributed as dist
from torch import Tensor

from adlr.checks import require_range
from adlr.tensors.buckets import Group
from adlr.tensors.shards import is_flat_shard

DEFAULT_LR = 1e-3
ENDLESS = (None, -1, math.inf)  # Lightning's lengths for a run with no end
KERNEL_CHOICES = ("fused", "foreach", "differentiable")


class Options(TypedDict, total=False):
    total_steps: float | None
    min_lr: float
    max_lr: float
    average: bool
    keep_best: bool
    shard_group: dist.ProcessGroup | None
    capturable: bool
    # torch's, which change nothing: the step is always fused.
    fused: bool | None
    foreach: bool | None
    differentiable: bool


def checked_options(optimizer: str, given: Options) -> dict[str, Any]:
    """The options that were given and have an effect."""
    if unknown := given.keys() - Options.__annotations__.keys():
        raise TypeError(f"{optimizer} got an unexpected keyword argument {min(unknown)!r}")
    if given.get("differentiable"):
        raise ValueError("adlr's step is not differentiable")
    options: dict[str, Any] = {k: v for k, v in given.items() if k not in KERNEL_CHOICES}
    if (steps := options.pop("total_steps", None)) not in ENDLESS:
        if not (isinstance(steps, Real) and float(steps) > 0 and float(steps).is_integer()):
            raise ValueError(f"total_steps must be a whole number above 0, not {steps!r}")
        options["total_steps"] = math.floor(steps)
    min_lr, max_lr = given.get("min_lr", 0.0), given.get("max_lr", math.inf)
    require_range("min_lr", min_lr)
    if not (max_lr > 0 and max_lr >= min_lr):
        raise ValueError(f"max_lr must be above 0 and at least min_lr, not {max_lr}")
    return options


def require_valid_group(
    group: Group, rule_settings: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    for key in ("lr", "weight_decay", "eps"):
        require_range(key, float(group.get(key, 0)))
    require_range("momentum", group.get("momentum", 0), below=1)
    for index, beta in enumerate(group.get("betas", ())):
        require_range(f"betas[{index}]", beta, below=1)
    if group.get("nesterov") and not group["momentum"]:
        raise ValueError("nesterov needs a momentum above 0")
    common = dict.fromkeys(Options.__annotations__) | {**rule_settings, **options}
    for key in (group.keys() & common.keys()).difference(KERNEL_CHOICES, ["capturable"]):
        if group[key] != common[key]:
            raise ValueError(f"{key} holds for all groups: pass it to the constructor")
    require_supported(group["params"], options.get("shard_group"))


def require_supported(params: Iterable[Tensor], shard_group: dist.ProcessGroup | None) -> None:
    for param in params:
        if param.is_complex():
            raise ValueError("adlr takes no complex parameters: use torch.view_as_real")
        if is_flat_shard(param) and shard_group is None:
            raise ValueError(
                "these parameters are FSDP1 shards, and each rank would find a rate of its "
                "own: pass shard_group=model.process_group"
            )
