"""The parameters that have state, and which bucket each goes into."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from adlr.tensors.buckets import PART, Bucket, Buffers, Group
from adlr.tensors.shards import placement

type Signature = tuple[torch.Size, torch.dtype, torch.device]


class Roster:
    _merged: Mapping[int, int] = {}

    def __init__(self) -> None:
        self.signatures: dict[Tensor, Signature] = {}  # at the time that their state was made
        self.parts: dict[Tensor, int] = {}  # as in their state, which a GPU may hold
        self.forget()

    def forget(self) -> None:
        self._key: list[Any] = []
        self._sorted: list[Bucket] | None = None

    def merge(self, merged: Mapping[int, int]) -> None:
        """Puts some parts into the buckets of others, since each bucket has a fixed cost."""
        if merged != self._merged:
            self._merged = merged
            self.forget()

    def buckets(
        self, groups: list[Group], states: dict[Tensor, Buffers], takes_sparse: bool
    ) -> list[Bucket] | None:
        """The parameters that have gradients, or None if one has no state that is known to fit."""
        if torch.compiler.is_compiling():  # then any change has it traced anew
            buckets = self._sort(groups, states, takes_sparse, traced=True)
        else:
            # Sorting costs as much as a step on small tensors, and seeing no change far less.
            if (key := _cache_key(groups, states)) != self._key:
                self._sorted = self._sort(groups, states, takes_sparse, traced=False)
                self._key = [] if self._sorted is None else key
            buckets = self._sorted
        return None if buckets is None else [_with_gradients(bucket) for bucket in buckets]

    def _sort(
        self, groups: list[Group], states: dict[Tensor, Buffers], takes_sparse: bool, traced: bool
    ) -> list[Bucket] | None:
        buckets: dict[object, Bucket] = {}
        for index, group in enumerate(groups):
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                if grad.layout is not torch.strided and not (takes_sparse and grad.is_sparse):
                    raise ValueError(
                        "this optimizer takes no sparse gradients: build the layer with "
                        "sparse=False, or wrap one that does in adlr.Adaptive"
                    )
                shape, dtype, device = now = signature(param)
                state, part = states.get(param, {}), self.parts.get(param)
                if part is None or PART not in state:
                    return None
                if not traced and self.signatures[param] != now:
                    return None
                if grad.shape != shape:
                    raise ValueError(
                        f"a parameter of shape {tuple(shape)} has a gradient of shape "
                        f"{tuple(grad.shape)}: after resizing it, set its grad to None"
                    )
                part = self._merged.get(part, part)
                kind = index, device, dtype, placement(param), part, grad.is_sparse, *sorted(state)
                if (bucket := buckets.get(kind)) is None:
                    bucket = buckets[kind] = Bucket(
                        group, index, part, [], [], [], grad.is_sparse, self.parts
                    )
                bucket.params.append(param)
                bucket.states.append(state)
        return list(buckets.values())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_key": [], "_sorted": None}  # ids mean nothing to a copy


def signature(param: Tensor) -> Signature:
    return param.shape, param.dtype, param.device


def _cache_key(groups: list[Group], states: dict[Tensor, Buffers]) -> list[Any]:
    """All that sorting depends on. The buckets hold what the ids stand for, so none is reused."""
    key: list[Any] = [*map(id, states), *map(id, states.values())]
    key += [len(state) for state in states.values() if isinstance(state, dict)]
    for group in groups:
        key.append(id(group))
        for param in group["params"]:
            if (grad := param.grad) is not None:
                key += id(param), param.shape, param.dtype, param.device, grad.shape, grad.layout
    return key


def _with_gradients(bucket: Bucket) -> Bucket:
    grads: list[Any] = [param.grad for param in bucket.params]
    if where := placement(bucket.params[0]):  # such as a sum that is still pending
        grads = [grad if placement(grad) == where else grad.redistribute(*where) for grad in grads]
    if bucket.group.get("maximize"):
        grads = [-grad for grad in grads]
    return bucket._replace(grads=grads)
