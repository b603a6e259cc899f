"""Norms and inner products over lists of tensors, in float32 or wider."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adlr.tensors.buckets import GPU_CHUNK, Bucket, wide

MANY = 256  # tensors on a GPU, from which a norm for each costs the host more than joining them


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """One vector in logical order, whatever the memory layouts. Never write to it."""
    rows = [tensor.reshape(-1) for tensor in tensors]
    return (torch.cat(rows) if len(rows) > 1 else rows[0]).to(wide(rows[0].dtype))


def entries(tensor: Tensor) -> Tensor:
    """A sparse tensor's values, or a dense tensor itself."""
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def squared_gradient(bucket: Bucket) -> Tensor:
    """The squared norm, as one element. It is not finite if any gradient is not."""
    grads = bucket.local(bucket.grads)
    if bucket.sparse:
        grads = [entries(grad) for grad in grads]
    elif len(grads) >= MANY and not grads[0].is_cpu:
        grads = _small_ones_joined(grads)
    dtype = torch.float32 if grads[0].dtype == torch.float16 else None  # float16 would overflow
    norms = torch.stack(torch._foreach_norm(grads, 2, dtype)).to(wide(grads[0].dtype))
    return (norms @ norms)[None]


def _small_ones_joined(tensors: list[Tensor]) -> list[Tensor]:
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for tensor in tensors:
        by_shape.setdefault(tensor.shape, []).append(tensor)
    joined = []
    for shape, alike in by_shape.items():
        small = shape and 1 < len(alike) <= GPU_CHUNK // max(MANY, 8 * shape.numel())
        joined += [torch.cat(alike)] if small else alike
    return joined
