"""Norms and inner products over lists of tensors, in float32 or wider."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adlr.tensors.buckets import Bucket, wide

THREADED = 2**16  # elements from which a norm is worth sharing among threads


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """One vector in logical order, whatever the memory layouts. Never write to it."""
    rows = [tensor.reshape(-1) for tensor in tensors]
    return (torch.cat(rows) if len(rows) > 1 else rows[0]).to(wide(rows[0].dtype))


def entries(tensor: Tensor) -> Tensor:
    """A sparse tensor's values, or a dense tensor itself."""
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def squared_gradient(bucket: Bucket) -> Tensor:
    """The squared norm, as one element. It is not finite if any gradient is not."""
    grads = [entries(grad) for grad in bucket.local(bucket.grads)]
    dtype = torch.float32 if grads[0].dtype == torch.float16 else None  # float16 would overflow
    if grads[0].is_cpu and not dtype:
        grads = [_row_norms(grad) if grad.numel() > THREADED else grad for grad in grads]
    norms = torch.stack(torch._foreach_norm(grads, 2, dtype))
    return norms.to(wide(norms.dtype)).square().sum(0, keepdim=True)


def _row_norms(tensor: Tensor) -> Tensor:
    """On the CPU one norm takes one thread, and those of many rows take all."""
    if tensor.ndim < 2 or not tensor.is_contiguous():
        return tensor
    norms: Tensor = torch.linalg.vector_norm(tensor.flatten(1), dim=1)
    return norms
