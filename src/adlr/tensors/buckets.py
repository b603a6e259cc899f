"""Parameters sorted into lists that one kernel can take."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adlr.tensors.shards import local, placement

type Group = dict[str, Any]
type Buffers = dict[str, Any]
type Signature = tuple[torch.Size, torch.dtype, torch.device]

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

    def chunks(self, limit: int = CHUNK) -> Iterator[Bucket]:
        """Consecutive parts with `limit` weights at most, which keeps temporaries small."""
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
        params, grads, states = self[3:]
        return Bucket(
            self.group,
            self.group_index,
            self.part,
            [params[i] for i in indices],
            [grads[i] for i in indices],
            [states[i] for i in indices],
        )


def gather(
    groups: list[Group],
    states: dict[Tensor, Buffers],
    signatures: dict[Tensor, Signature],
    parts: dict[Tensor, int],
    takes_sparse: bool,
) -> list[Bucket] | None:
    """The parameters that have gradients, or None if one has no state that is known to fit it."""
    buckets: dict[object, Bucket] = {}
    traced = torch.compiler.is_compiling()  # then a change of signature has it traced anew
    for index, group in enumerate(groups):
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            if grad.layout is not torch.strided and not (takes_sparse and grad.is_sparse):
                raise ValueError(
                    "this optimizer takes no sparse gradients: build the layer with sparse=False, "
                    "or wrap one that does in adlr.Adaptive"
                )
            shape, dtype, device = now = signature(param)
            state, part = states.get(param, {}), parts.get(param)
            if part is None or PART not in state or not (traced or signatures[param] == now):
                return None
            if grad.shape != shape:
                raise ValueError(
                    f"a parameter of shape {tuple(shape)} has a gradient of shape "
                    f"{tuple(grad.shape)}: after resizing it, set its grad to None"
                )
            if (where := placement(param)) and placement(grad) != where:
                grad = grad.redistribute(*where)  # such as a sum that is still pending
            kind = index, device, dtype, where, part, *state
            if (bucket := buckets.get(kind)) is None:
                bucket = buckets[kind] = Bucket(group, index, part, [], [], [])
            bucket.params.append(param)
            bucket.grads.append(-grad if group.get("maximize") else grad)
            bucket.states.append(state)
    return list(buckets.values())


def signature(param: Tensor) -> Signature:
    return param.shape, param.dtype, param.device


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
