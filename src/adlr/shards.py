"""Weights that are spread over processes: DTensor (FSDP2), FSDP1 and ZeRO."""

import math
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")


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


def process_groups(param: Tensor | None) -> list[dist.ProcessGroup]:
    """The groups across which a DTensor is split."""
    if (where := placement(param)) is None:
        return []
    mesh, placements = where
    return [mesh.get_group(axis) for axis, how in enumerate(placements) if not how.is_replicate()]


def total(
    terms: list[tuple[Tensor | None, int, Tensor]],
    length: int,
    device: torch.device,
    explicit: dist.ProcessGroup | None,
) -> Tensor:
    """Adds up terms over all ranks, into one vector of this length.

    A term is a parameter, an offset, and sums over tensors that are split as that parameter is.
    Under DDP nothing is split and nothing is sent: the ranks hold the same sums already.
    """
    splits = [[explicit] if explicit else process_groups(param) for param, _, _ in terms]
    groups = [explicit] if explicit else list({group: None for own in splits for group in own})
    if len(terms) == 1 and not groups and len(terms[0][2]) == length:
        return terms[0][2]
    dtype = torch.float32 if device.type == "mps" else torch.float64
    result = torch.zeros(length, dtype=dtype, device=device)
    for own, (_, offset, sums) in zip(splits, terms, strict=True):
        copies = math.prod([group.size() for group in groups if group not in own])
        result[offset : offset + len(sums)].add_(sums.to(device), alpha=1 / copies)
    for group in groups:
        dist.all_reduce(result, group=group)
    return result


def from_every_rank(items: list[Item], group: dist.ProcessGroup | None) -> list[Item]:
    """Every rank's items, in the order of the ranks."""
    if group is None:
        return items
    lists: list[list[Item]] = [[] for _ in range(group.size())]
    dist.all_gather_object(lists, items, group)
    return [item for own in lists for item in own]
