"""Norms and inner products over lists of tensors, in float32 or wider."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adlr.tensors.buckets import GPU_CHUNK, Bucket, wide

MANY = 64  # tensors of one shape, from which a GPU's host joins them sooner than it takes norms
JOINABLE = 2**16  # elements in one of those, at most


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """One vector in logical order, whatever the memory layouts. Never write to it."""
    rows = [tensor.reshape(-1) for tensor in tensors]
    return (torch.cat(rows) if len(rows) > 1 else rows[0]).to(wide(rows[0].dtype))


def entries(tensor: Tensor) -> Tensor:
    """A sparse tensor's values, or a dense tensor itself."""
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def squared_gradient(bucket: Bucket) -> Tensor:
    """The squared norm, as one element. It is not finite if any gradient is not."""
    grads, dtype = bucket.local(bucket.grads), wide(bucket.grads[0].dtype)
    if bucket.sparse:
        grads = [entries(grad) for grad in grads]
    small_lists: list[list[Tensor]] = []
    if len(grads) > 3 * MANY and not (bucket.sparse or grads[0].is_cpu):
        grads, small_lists = _split_off_small(grads)
    widened = dtype if bucket.grads[0].dtype == torch.float16 else None  # float16 would overflow
    squares = [_square(torch.stack(torch._foreach_norm(grads, 2, widened)), dtype)] if grads else []
    squares += [_square(torch.cat(small).flatten(), dtype) for small in small_lists]
    return squares[0][None] if len(squares) == 1 else torch.stack(squares).sum(0, keepdim=True)


def _square(vector: Tensor, dtype: torch.dtype) -> Tensor:
    vector = vector.to(dtype)
    return vector @ vector


def _split_off_small(tensors: list[Tensor]) -> tuple[list[Tensor], list[list[Tensor]]]:
    """The rest, and lists of small tensors of one shape, as a model's many adapters are."""
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for tensor in tensors:
        by_shape.setdefault(tensor.shape, []).append(tensor)
    rest, small_lists = [], []
    for shape, alike in by_shape.items():
        if len(alike) >= MANY and shape and 0 < shape.numel() <= JOINABLE:
            count = GPU_CHUNK // 8 // shape.numel()
            small_lists += [alike[start : start + count] for start in range(0, len(alike), count)]
        else:
            rest += alike
    return rest, small_lists
