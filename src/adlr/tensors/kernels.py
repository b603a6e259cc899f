"""Safe calls into torch's fused and foreach kernels, with floats or tensors for numbers."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from adlr.tensors.buckets import CHUNK
from adlr.tensors.scalars import Flag, Scalar

Kernel = Callable[..., None]


def opaque(arguments: str, mutates: Sequence[str]) -> Callable[[Kernel], Kernel]:
    """Has `torch.compile` call a kernel as it is, without tracing it."""

    def decorate(kernel: Kernel) -> Kernel:
        name, schema = f"adlr::{kernel.__name__.lstrip('_')}", f"({arguments}) -> ()"
        operator = torch.library.custom_op(name, kernel, mutates_args=mutates, schema=schema)

        @wraps(kernel)
        def call(*given: Any) -> None:
            run: Kernel = operator if torch.compiler.is_compiling() else kernel
            run(*given)

        return call

    return decorate


def fused(arguments: str, mutates: Sequence[str]) -> Callable[[Kernel], Kernel]:
    """Makes `kernel(lr, taken, ...)` callable as `(lr, valid, ...)`, also in `torch.compile`."""

    def decorate(kernel: Kernel) -> Kernel:
        untraced = opaque(f"Tensor lr, Tensor taken, {arguments}", mutates)(kernel)

        @wraps(kernel)
        def call(lr: Scalar, valid: Flag, weights: list[Tensor], *rest: Any) -> None:
            if not isinstance(valid, Tensor):
                return kernel(lr, None, weights, *rest)
            device = weights[0].device
            lr = _as_lr(lr, device) if isinstance(lr, Tensor) else lr
            return untraced(lr, valid.to(device, torch.float32), weights, *rest)

        return call

    return decorate


def aligned(
    weights: list[Tensor], grads: list[Tensor], buffers: list[Tensor], *others: list[Tensor]
) -> Iterator[Sequence[list[Tensor]]]:
    """The same lists, in parts whose weights and gradients are laid out as their buffers are.

    Fused kernels walk raw memory, so other layouts or dtypes give wrong values with no error.
    Such a weight is updated through a copy, which is written back when the caller comes for more.
    """
    columns = weights, grads, buffers, *others
    sizes = list(map(Tensor.numel, weights))
    for column in (buffers, *[other for other in others if other[0].ndim]):
        if list(map(Tensor.numel, column)) != sizes:
            raise ValueError("the optimizer's state was replaced by tensors of other sizes")
    misfits = [
        index
        for index, (w, g, b) in enumerate(zip(weights, grads, buffers, strict=True))
        if not (
            w.dtype is g.dtype is b.dtype
            and (
                (w.is_contiguous() and g.is_contiguous() and b.is_contiguous())
                or w.stride() == g.stride() == b.stride()
            )
        )
    ]
    if not misfits:
        yield columns
        return
    if fits := sorted(set(range(len(weights))).difference(misfits)):
        yield [[column[index] for index in fits] for column in columns]
    rows = [[column[index] for column in columns] for index in misfits]
    parts = [[block] for row in rows for block in _blocks(row)] if buffers[0].is_cpu else [rows]
    for part in parts:
        own_weights, own_grads, own_buffers, *rest = map(list, zip(*part, strict=True))
        staged = copies(own_weights, like=own_buffers)
        yield [staged, copies(own_grads, like=own_buffers), own_buffers, *rest]
        torch._foreach_copy_(own_weights, staged)


def copies(tensors: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    """In the dtypes and layouts of others."""
    made = [torch.empty_like(tensor) for tensor in like]
    torch._foreach_copy_(made, tensors)
    return made


def _blocks(tensors: list[Tensor]) -> list[list[Tensor]]:
    """A large weight and its like in blocks of rows, whose copies stay in the CPU's cache."""
    weight, _, buffer, *_ = tensors
    if weight.numel() <= CHUNK or not buffer.is_contiguous():
        return [tensors]
    rows = max(1, CHUNK * len(weight) // weight.numel())
    starts = range(0, len(weight), rows)
    return [[t[start : start + rows] if t.ndim else t for t in tensors] for start in starts]


def scale(tensors: list[Tensor], factor: Scalar) -> None:
    if isinstance(factor, Tensor):
        torch._foreach_mul_(tensors, _as_entry_of(tensors[0], factor))
    elif factor != 1:
        torch._foreach_mul_(tensors, factor)


def add_scaled(targets: list[Tensor], sources: Sequence[Tensor], factor: Scalar) -> None:
    if isinstance(factor, Tensor):  # as `alpha` it would be read on the host
        sources = [source.to(targets[0].dtype) for source in sources]
        sources, factor = torch._foreach_mul(sources, _as_entry_of(targets[0], factor)), 1.0
    torch._foreach_add_(targets, list(sources), alpha=factor)


def add_unless(skip: Tensor, targets: list[Tensor], sources: list[Tensor], factor: Tensor) -> None:
    """For aligned tensors. SGD's kernel needs no copy to keep a skipped step's NaN out."""
    torch._fused_sgd_(
        targets,
        sources,
        [],
        lr=_as_lr(factor, skip.device),
        momentum=0.0,
        weight_decay=0.0,
        dampening=0.0,
        nesterov=False,
        maximize=True,
        is_first_step=False,
        found_inf=skip,
    )


def _as_lr(number: Tensor, device: torch.device) -> Tensor:
    return number.to(device, torch.float32 if device.type == "cuda" else torch.float64)


def _as_entry_of(tensor: Tensor, number: Tensor) -> Tensor:
    """With a number of another dtype, a foreach kernel is launched once for each tensor."""
    return number.to(tensor.device, tensor.dtype)


def blend(targets: list[Tensor], sources: Sequence[Tensor], weight: Scalar) -> None:
    """Moves each target toward its source, by `weight` of the way."""
    sources = [source.to(targets[0].dtype) for source in sources]
    if isinstance(weight, Tensor):
        add_scaled(targets, torch._foreach_sub(sources, targets), weight)
    else:
        torch._foreach_lerp_(targets, sources, weight)


def either(valid: Flag, tensors: list[Tensor], instead: list[Tensor]) -> list[Tensor]:
    """Keeps a skipped step's gradients, which may hold NaN, out of the state."""
    if not isinstance(valid, Tensor):
        return tensors if valid else instead
    valid = valid.to(tensors[0].device)
    return [torch.where(valid, a, b) for a, b in zip(tensors, instead, strict=True)]
