"""Weights that are spread over processes: DTensor (FSDP2), FSDP1 and ZeRO."""

import math
import traceback
from collections.abc import Callable, Mapping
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
    if (where := placement(like)) is None:
        return full
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(full, *where, src_data_rank=None)).to(full.device)


def share_out(work: Callable[[Tensor], Tensor], stack: Tensor, like: Tensor) -> Tensor:
    """`work(stack)` for a stack that every rank holds whole, with each doing some of its items."""
    groups = [] if torch.compiler.is_compiling() else process_groups(like)
    if len(stack) < 2 or not groups:
        return work(stack)
    group = max(groups, key=lambda group: group.size())
    done = stack.to(cast(Any, like).device_mesh.device_type).contiguous()
    parts = done.tensor_split(min(group.size(), len(stack)))
    if group.rank() < len(parts):
        parts[group.rank()].copy_(work(parts[group.rank()]))
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)
    return done.to(stack.device)


def local_sample(tensor: Tensor, length: int, stride: int) -> Tensor:
    """Every `stride`-th entry of a DTensor, with 0 for those that other ranks hold."""
    if not (shard := local(tensor)).numel():
        return shard.new_zeros(length)
    layout = length, stride, tuple(tensor.shape), tuple(shard.shape), shard.device
    if torch.compiler.is_compiling():
        from adlr.tracing import constant_offsets

        held, indices = _locate(constant_offsets(tensor), *layout)
    else:
        held, indices = _locate_once(offsets_of(tensor), *layout)
    return torch.where(held, shard.take(indices), 0)


def offsets_of(tensor: Any) -> tuple[int, ...]:
    """Where this rank's shard of a DTensor begins on each axis, as a checkpoint records it."""
    return tuple(tensor.__create_chunk_list__()[0].offsets)


def _locate(
    offsets: tuple[int, ...],
    length: int,
    stride: int,
    shape: tuple[int, ...],
    shard_shape: tuple[int, ...],
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Which of the sampled entries a shard holds, and at which of its flat indices."""
    places = torch.arange(length, device=device) * stride
    held, indices = torch.ones_like(places, dtype=torch.bool), torch.zeros_like(places)
    for axis, (offset, size) in enumerate(zip(offsets, shard_shape, strict=True)):
        within = places // math.prod(shape[axis + 1 :]) % shape[axis] - offset
        held, indices = held & (within >= 0) & (within < size), indices * size + within
    return held, indices * held


_locate_once = lru_cache(1_024)(_locate)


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


def mean_over_ranks(number: float, device: torch.device) -> float:
    if not (dist.is_available() and dist.is_initialized() and (world := dist.group.WORLD)):
        return number
    share = torch.tensor(number / world.size(), dtype=torch.float64, device=device)
    return all_reduce(share, world).item()


@torch.no_grad()
def put_weights(
    params: list[Tensor],
    states: Mapping[Tensor, Any],
    name: str,
    shard_group: dist.ProcessGroup | None,
) -> None:
    """Overwrites each parameter with the buffer of this name in its state, if it has one."""
    own = [index for index, param in enumerate(params) if name in states.get(param, {})]
    for index in own:
        params[index].copy_(states[params[index]][name])
    if shard_group and not any(map(is_flat_shard, params)):  # ZeRO keeps each on one rank
        for index, rank in from_every_rank([(i, shard_group.rank()) for i in own], shard_group):
            dist.broadcast(params[index], group=shard_group, group_src=rank)


def from_every_rank[Item](items: list[Item], group: dist.ProcessGroup | None) -> list[Item]:
    """Every rank's items, in the order of the ranks."""
    if group is None:
        return items
    lists: list[list[Item]] = [[] for _ in range(group.size())]
    dist.all_gather_object(lists, items, group)
    return [item for own in lists for item in own]
