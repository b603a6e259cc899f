"""Weights that are spread over processes: DTensor (FSDP2), FSDP1 and ZeRO."""

import math
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor


def placement(tensor: Any) -> tuple[Any, Any] | None:
    """A DTensor's mesh and placements. Duck-typed, since importing DTensor is slow."""
    return (tensor.device_mesh, tensor.placements) if hasattr(tensor, "placements") else None


def local(tensor: Any) -> Tensor:
    return cast(Tensor, tensor.to_local() if placement(tensor) else tensor)


def whole(tensor: Any) -> Tensor:
    return cast(Tensor, tensor.full_tensor() if placement(tensor) else tensor)


def part_of(full: Tensor, like: Tensor) -> Tensor:
    """This rank's part of a tensor that every rank holds whole."""
    if (where := placement(like)) is None:
        return full
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(full, *where, src_data_rank=None))


def is_flat_shard(param: Tensor) -> bool:
    """Whether FSDP1 has cut this parameter up, leaving no trace of its shape or its group."""
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def process_groups(param: Tensor) -> list[dist.ProcessGroup]:
    """The groups across which a DTensor is split."""
    if (where := placement(param)) is None:
        return []
    mesh, placements = where
    return [mesh.get_group(axis) for axis, how in enumerate(placements) if not how.is_replicate()]


def total(
    params: list[Tensor],
    parts: list[Tensor],
    width: int,
    device: torch.device,
    explicit: dist.ProcessGroup | None,
) -> Tensor:
    """Adds up vectors of sums, each over tensors split as one of `params` is, over all ranks.

    Under DDP nothing is split and nothing is sent: the ranks hold the same sums already.
    """
    splits = [[explicit] if explicit else process_groups(param) for param in params]
    groups = [explicit] if explicit else list({group: None for own in splits for group in own})
    if len(parts) == 1 and not groups:
        return parts[0]
    dtype = torch.float32 if device.type == "mps" else torch.float64
    result = torch.zeros(width, dtype=dtype, device=device)
    for own, part in zip(splits, parts, strict=True):
        copies = math.prod([group.size() for group in groups if group not in own])
        result.add_(part.to(device), alpha=1 / copies)
    for group in groups:
        dist.all_reduce(result, group=group)
    return result
