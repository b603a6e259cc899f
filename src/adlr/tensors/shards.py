"""Weights that are spread over processes: DTensor (FSDP2), FSDP1 and ZeRO."""

import math
import traceback
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
DEEPSPEED = tuple(
    f"deepspeed.runtime.{name}" for name in ("zero.", "bf16_optimizer", "fp16.fused_optimizer")
)


class Term(NamedTuple):
    """Sums over tensors that are split as a parameter is, if any, and their place in a vector."""

    param: Tensor | None
    offset: int
    sums: Tensor


def placement(tensor: Any) -> tuple[Any, Any] | None:
    """A DTensor's mesh and placements. Duck-typed, since importing DTensor is slow."""
    return (tensor.device_mesh, tensor.placements) if hasattr(tensor, "placements") else None


def rank_count(tensor: Tensor) -> int:
    """How many ranks a DTensor's mesh has."""
    return int(where[0].size()) if (where := placement(tensor)) else 1


def local(tensor: Any) -> Tensor:
    return cast(Tensor, tensor.to_local() if placement(tensor) else tensor)


def whole(tensor: Any) -> Tensor:
    if placement(tensor):  # an offloaded shard is not on the device that its mesh sends from
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor().to(tensor.device)
    return cast(Tensor, tensor)


def shard_of(full: Tensor, like: Tensor) -> Tensor:
    """This rank's part of a tensor that every rank holds whole."""
    return _cut(full, *where) if (where := placement(like)) else full


def _cut(full: Tensor, mesh: Any, placements: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(full, mesh, placements, src_data_rank=None)).to(full.device)


def share_out(work: Callable[[Tensor], Tensor], stack: Tensor, like: Tensor) -> Tensor:
    """`work(stack)` for a stack that every rank holds whole, with each doing some of its items."""
    if (where := placement(like)) is None:
        return work(stack)
    from torch.distributed.tensor import DTensor, Shard

    mesh, stack = where[0], stack.contiguous()
    by_item = [Shard(0)] * mesh.ndim
    done = work(_cut(stack, mesh, by_item)).contiguous()
    parts = DTensor.from_local(done, mesh, by_item, shape=stack.shape, stride=stack.stride())
    return whole(parts).to(stack.device)


def own_among_every(tensor: Any, length: int, stride: int) -> Tensor:
    """Every `stride`-th entry of a DTensor, with 0 for those that other ranks hold."""
    own = local(tensor)
    layout = tensor.shape, tensor.device_mesh, tensor.placements, own.device
    places, indices = _places_among_every(stride, *layout)
    return own.new_zeros(length).index_copy_(0, places, own.take(indices))


@lru_cache(1_024)
def _places_among_every(
    stride: int, shape: torch.Size, mesh: Any, placements: Any, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Where this rank's entries stand among those that are taken, and where in its shard."""
    marks = torch.zeros(shape.numel(), dtype=torch.int32, device=device)
    marks[::stride] = torch.arange(1, len(marks[::stride]) + 1, device=device)
    own = _cut(marks.view(shape), mesh, placements).flatten()
    indices = own.nonzero().flatten()
    return own[indices].long() - 1, indices


def is_flat_shard(param: Tensor) -> bool:
    """Whether FSDP1 has cut this parameter up, leaving no trace of its shape or its group."""
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def partitioning_group() -> dist.ProcessGroup | None:
    """The group of the ZeRO optimizer that is calling, if one is.

    ZeRO and DeepSpeed hand each rank some of the weights and leave no mark on them, so only the
    call stack shows it.
    """
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module == ZERO:
            return cast(dist.ProcessGroup, frame.f_locals["self"].process_group)
        if module.startswith(DEEPSPEED):
            raise ValueError(
                "DeepSpeed flattens the weights and splits them over the ranks, so adlr can find "
                "no safe rate for them: use FSDP2, or torch's ZeroRedundancyOptimizer"
            )
    return None


def process_groups(param: Tensor | None) -> list[dist.ProcessGroup]:
    """The groups across which a DTensor is split."""
    if (where := placement(param)) is None:
        return []
    mesh, placements = where
    return [mesh.get_group(axis) for axis, how in enumerate(placements) if not how.is_replicate()]


def total(
    terms: list[Term],
    length: int,
    device: torch.device,
    explicit: dist.ProcessGroup | None,
) -> Tensor:
    """Adds up terms over all ranks, into one vector of this length.

    Under DDP nothing is split and nothing is sent: the ranks hold the same sums already.
    """
    splits = [[explicit] if explicit else process_groups(param) for param, _, _ in terms]
    groups = [explicit] if explicit else list({group: None for own in splits for group in own})
    if len(terms) == 1 and not groups and len(terms[0].sums) == length:
        return terms[0].sums
    dtype = torch.float32 if device.type == "mps" else torch.float64
    result = torch.zeros(length, dtype=dtype, device=device)
    for own, (_, offset, sums) in zip(splits, terms, strict=True):
        copies = math.prod([group.size() for group in groups if group not in own])
        result[offset : offset + len(sums)].add_(sums.to(device), alpha=1 / copies)
    for group in groups:
        result = all_reduce(result, group)
    return result


def all_reduce(tensor: Tensor, group: dist.ProcessGroup, op: Any = dist.ReduceOp.SUM) -> Tensor:
    """Also for a tensor on the CPU, as offloading gives, in a group that sends only from GPUs."""
    sent = tensor.cuda() if tensor.is_cpu and dist.get_backend(group) == "nccl" else tensor
    dist.all_reduce(sent, op, group)
    return sent.to(tensor.device)


def from_every_rank[Item](items: list[Item], group: dist.ProcessGroup | None) -> list[Item]:
    """Every rank's items, in the order of the ranks."""
    if group is None:
        return items
    lists: list[list[Item]] = [[] for _ in range(group.size())]
    dist.all_gather_object(lists, items, group)
    return [item for own in lists for item in own]
