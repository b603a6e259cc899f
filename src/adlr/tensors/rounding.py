"""Compensated summation for 16-bit weights, to which a small step would add nothing.

A step is added to the weight's rounding error, and moves from there into the weight once it shows.
"""

import torch
from torch import Tensor

from adlr.tensors.buckets import Bucket, Buffers
from adlr.tensors.kernels import add_scaled, copies, opaque, scale
from adlr.tensors.scalars import Scalar

ROUNDING_ERROR = "rounding_error"


def new_rounding_error(param: Tensor) -> Buffers:
    if param.element_size() > 2:
        return {}
    dtype = (
        torch.float32 if param.dtype == torch.float16 else param.dtype
    )  # float16 would underflow
    return {ROUNDING_ERROR: torch.zeros_like(param, dtype=dtype)}


def is_compensated(bucket: Bucket) -> bool:
    return ROUNDING_ERROR in bucket.states[0]


def targets(bucket: Bucket) -> list[Tensor]:
    """The tensors that a step is added to."""
    return bucket.buffers(ROUNDING_ERROR) if is_compensated(bucket) else bucket.local(bucket.params)


def decay(bucket: Bucket, amount: Scalar) -> None:
    """Takes this share of each weight off it."""
    if not is_compensated(bucket):
        scale(targets(bucket), 1 - amount)
    else:
        add_scaled(targets(bucket), bucket.local(bucket.params), -amount)


# The compiler would fuse the rounding away, and with it the error.
@opaque("Tensor(a!)[] weights, Tensor(b!)[] errors", mutates=("weights", "errors"))
def carry(weights: list[Tensor], errors: list[Tensor]) -> None:
    """Moves as much of each error into its weight as that can hold."""
    before = copies(weights, like=errors)
    torch._foreach_add_(weights, errors)
    torch._foreach_sub_(before, weights)
    torch._foreach_add_(errors, before)
