"""Parameters sorted into lists that one kernel can take."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adlr.tensors.shards import local, placement

type Group = dict[str, Any]
type Buffers = dict[str, Any]

PART = "part"  # the key of the index of the rate that a parameter takes
CHUNK = 2**18  # elements in a temporary, unless one tensor alone is larger
GPU_CHUNK = 2**25  # the same where launches cost more than misses of the cache


class Bucket(NamedTuple):
    """A group's parameters with gradients, alike in device, dtype, sharding and state."""

    group: Group
    group_index: int
    part: int
    params: list[Tensor]
    grads: list[Tensor]
    states: list[Buffers]
    sparse: bool  # whether the gradients are
    parts: Mapping[Tensor, int] = {}  # each parameter's own, which may be merged into `part`

    def buffers(self, name: str) -> list[Tensor]:
        return self.local([state[name] for state in self.states])

    def local(self, tensors: list[Tensor]) -> list[Tensor]:
        """This rank's part of tensors that are sharded as the parameters are."""
        return [local(tensor) for tensor in tensors] if placement(self.params[0]) else tensors

    def split(self, key: Callable[[Tensor, Buffers], Hashable]) -> list[Bucket]:
        parts: dict[Hashable, list[int]] = {}
        for index, (param, state) in enumerate(zip(self.params, self.states, strict=True)):
            parts.setdefault(key(param, state), []).append(index)
        return [self._select(indices) for indices in parts.values()]

    def chunks(self, limit: int | None = None) -> Iterator[Bucket]:
        """Consecutive parts with `limit` weights at most, which keeps temporaries small."""
        limit = limit or (CHUNK if self.params[0].is_cpu else GPU_CHUNK)
        start = total = 0
        for index, param in enumerate(self.params):
            if total and total + param.numel() > limit:
                yield self._select(range(start, index))
                start, total = index, 0
            total += param.numel()
        yield self._select(range(start, len(self.params)))

    def gradients(self, l2: float) -> list[Tensor]:
        """This rank's gradients with the L2 term, as statistics. Never write to them."""
        dtype = wide(self.params[0].dtype)
        grads = [grad.to(dtype) for grad in self.local(self.grads)]
        return list(torch._foreach_add(grads, self.local(self.params), alpha=l2)) if l2 else grads

    def _select(self, indices: Sequence[int]) -> Bucket:
        return Bucket(
            self.group,
            self.group_index,
            self.part,
            [self.params[i] for i in indices],
            [self.grads[i] for i in indices],
            [self.states[i] for i in indices],
            self.sparse,
            self.parts,
        )


def members(groups: list[Group]) -> list[tuple[Any, Group]]:
    return [(param, group) for group in groups for param in group["params"]]


def device_of(groups: list[Group]) -> torch.device:
    """That of the first gradient, or else of the first parameter."""
    device = None
    for group in groups:
        for param in group["params"]:
            if param.grad is not None:
                return torch.device(param.device)
            device = device or param.device
    return device or torch.device("cpu")


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype for statistics: float32 or wider."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def zeros(param: Tensor) -> Tensor:
    """A buffer for statistics of one parameter."""
    return torch.zeros_like(param, dtype=wide(param.dtype))
