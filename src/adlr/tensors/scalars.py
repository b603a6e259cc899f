"""Arithmetic on numbers that are Python floats or 0-d tensors, so that a rule is written once.

Floats are a hundred times cheaper. A step that is captured or compiled needs tensors, since no
Python runs when it is replayed.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

type Scalar = float | Tensor
type Flag = bool | Tensor


def where(condition: Flag, if_true: Scalar, if_false: Scalar) -> Scalar:
    if not isinstance(condition, Tensor):
        return if_true if condition else if_false
    if not isinstance(if_true, Tensor):  # two floats would give float32
        if_true = torch.full_like(condition, if_true, dtype=torch.float64)
    return torch.where(condition, if_true, if_false)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    # Not by `where`: the compiler expands each use of an operand, which doubles at every level.
    if isinstance(a, Tensor):
        return a.clamp(max=b)
    return b.clamp(max=a) if isinstance(b, Tensor) else min(b, a)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, Tensor):
        return a.clamp(min=b)
    return b.clamp(min=a) if isinstance(b, Tensor) else max(b, a)


def total(numbers: Sequence[Scalar]) -> Scalar:
    tensors = [number for number in numbers if isinstance(number, Tensor)]
    if len(tensors) == len(numbers) > 3:  # in two kernels, and not in one for each
        return torch.stack(tensors).sum()
    return sum(numbers[1:], numbers[0]) if numbers else 0.0


def clamp(low: Scalar, x: Scalar, high: Scalar) -> Scalar:
    return minimum(maximum(low, x), high)


def lerp(start: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    return start + weight * (end - start)


def ratio(numerator: Scalar, denominator: Scalar) -> Scalar:
    """The quotient, or 0 where the denominator is 0."""
    return where(denominator == 0, 0.0, numerator / where(denominator == 0, 1.0, denominator))


def magnitude(x: Scalar) -> Scalar:
    return x.abs() if isinstance(x, Tensor) else abs(x)


def exp(x: Scalar) -> Scalar:
    return x.exp() if isinstance(x, Tensor) else math.exp(x)


def sqrt(x: Scalar) -> Scalar:
    return x.sqrt() if isinstance(x, Tensor) else math.sqrt(x)


def read(numbers: Tensor, on_host: bool) -> list[Scalar]:
    return numbers.tolist() if on_host else list(numbers.to(torch.float64, copy=True).unbind())


def write(numbers: Tensor, values: Sequence[Scalar], valid: Flag) -> None:
    """Stores the values where `valid` holds, in place, as a CUDA graph needs."""
    new = [v if isinstance(v, Tensor) else numbers.new_full((), v) for v in values]
    numbers.copy_(torch.as_tensor(where(valid, torch.stack(new), numbers)))


def choose[Numbers: tuple[Scalar, ...]](flag: Flag, a: Numbers, b: Numbers) -> Numbers:
    """`where` for two named tuples."""
    if not isinstance(flag, Tensor):
        return a if flag else b
    kind: Callable[..., Numbers] = type(a)
    return kind(*[x if x is y else where(flag, x, y) for x, y in zip(a, b, strict=True)])
