"""Parameters sorted into lists that one kernel can take."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from adlr.shards import local, placement

Group: TypeAlias = dict[str, Any]
Buffers: TypeAlias = dict[str, Any]  # tensors, and under "part" the index of the rate that it takes

CHUNK = 2**18  # elements in a temporary, unless one tensor alone is larger


class Batch(NamedTuple):
    """A group's parameters with gradients, alike in device, dtype, sharding and state."""

    group: Group
    params: list[Tensor]
    grads: list[Tensor]
    states: list[Buffers]

    @property
    def part(self) -> int:
        return int(self.states[0]["part"])

    def buffers(self, name: str) -> list[Tensor]:
        return self.local([state[name] for state in self.states])

    def local(self, tensors: list[Tensor]) -> list[Tensor]:
        """This rank's part of tensors that are sharded as the parameters are."""
        return [local(tensor) for tensor in tensors] if placement(self.params[0]) else tensors

    def split(self, key: Callable[[Tensor, Buffers], Hashable]) -> list["Batch"]:
        parts: dict[Hashable, list[int]] = {}
        for index, (param, state) in enumerate(zip(self.params, self.states, strict=True)):
            parts.setdefault(key(param, state), []).append(index)
        return [self._select(indices) for indices in parts.values()]

    def chunks(self, limit: int = CHUNK) -> Iterator["Batch"]:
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

    def _select(self, indices: Sequence[int]) -> "Batch":
        params, grads, states = self[1:]
        return Batch(
            self.group,
            [params[i] for i in indices],
            [grads[i] for i in indices],
            [states[i] for i in indices],
        )


def gather(groups: list[Group], states: dict[Tensor, Buffers]) -> list[Batch] | None:
    """The parameters that have gradients, or None if one of them has no part yet."""
    batches: dict[object, Batch] = {}
    for index, group in enumerate(groups):
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            if grad.layout is not torch.strided:
                raise ValueError(
                    "adlr takes no sparse gradients: build the layer with sparse=False"
                )
            if "part" not in (state := states.get(param, {})):
                return None
            kind = index, param.device, param.dtype, placement(param), state["part"], *state
            if (batch := batches.get(kind)) is None:
                batch = batches[kind] = Batch(group, [], [], [])
            batch.params.append(param)
            batch.grads.append(grad)
            batch.states.append(state)
    return list(batches.values())


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype for statistics: float32 or wider."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def zeros(param: Tensor) -> Tensor:
    """A buffer for statistics of one parameter."""
    return torch.zeros_like(param, dtype=wide(param.dtype))
