"""The fixed sample of the weights on which `drift` takes its products.

It is every k-th weight of each tensor in logical order, so neither the memory layout nor the
sharding can change it. Its size is bounded, and every rank holds the whole sample of a DTensor.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from adlr.tensors import shards
from adlr.tensors.buckets import Bucket, wide
from adlr.tensors.kernels import either, opaque
from adlr.tensors.rounding import ROUNDING_ERROR, is_compensated
from adlr.tensors.scalars import Flag, Scalar

SAMPLE = "sample"  # the key of a parameter's `Past`, stacked
SHAPE = "shape"  # that of an empty tensor, by which a saved sample shows whose it is
SMALLEST, SHARE, LARGEST = 25_000, 64, 100_000  # between these sizes, one weight in 64 is sampled
FEWEST = 64  # of one tensor, so that biases and norms have their say


class Past(NamedTuple):
    """What is kept of the sampled weights."""

    anchor: Tensor
    weights: Tensor  # at the last measurement,
    gradients: Tensor  # likewise
    multiplicity: Tensor  # how many weights each stands for; negative until it is first measured
    fraction: Tensor  # which each is of its tensor's sample


def new_past(param: Tensor, weights: int) -> Tensor:
    """For one parameter of a model with this many weights."""
    size, wanted = param.numel(), min(max(SMALLEST, weights // SHARE), LARGEST)
    length = -(-size // _coprime(min(weights // wanted, size // FEWEST), size))
    past = torch.zeros(len(Past._fields), length, dtype=wide(param.dtype), device=param.device)
    rows = Past(*past.unbind())
    rows.multiplicity.fill_(-size / max(1, length))
    rows.fraction.fill_(1 / max(1, length))
    return past


class Sample:
    """A bucket's sampled weights and gradients, beside their past."""

    def __init__(self, bucket: Bucket) -> None:
        self._buffers = [state[SAMPLE] for state in bucket.states]
        self._joined = torch.cat(self._buffers, 1)
        self._lengths = [buffer.shape[1] for buffer in self._buffers]
        sizes = list(zip([param.numel() for param in bucket.params], self._lengths, strict=True))
        strides = {(size, n): _coprime(-(-size // (n or 1)), size) for size, n in set(sizes)}
        self._steps = [(length, strides[size, length]) for size, length in sizes]
        self.past = Past(*self._joined.unbind())
        self.weights = self._take(bucket.params)
        if is_compensated(bucket):
            self.weights += self._take([state[ROUNDING_ERROR] for state in bucket.states])
        self.gradients = self._take([g.to_dense() if g.is_sparse else g for g in bucket.grads])
        for group in shards.process_groups(bucket.params[0]):
            both = shards.all_reduce(torch.stack([self.weights, self.gradients]), group)
            self.weights, self.gradients = both.unbind()

    def spans(self, chosen: list[bool]) -> list[slice]:
        """Where the entries of the chosen parameters are."""
        ends = zip(accumulate(self._lengths), self._lengths, chosen, strict=True)
        return [slice(end - length, end) for end, length, wanted in ends if wanted]

    def remember(self, pull: Scalar, valid: Flag) -> None:
        """Makes this the last measurement, and pulls the anchor toward it."""
        if valid is False:
            return
        past, weights, changing = self.past, self.weights, self._joined[:-1]  # all but `fraction`
        share = pull.to(weights) if isinstance(pull, Tensor) else pull
        anchor = torch.where(past.multiplicity > 0, past.anchor.lerp(weights, share), weights)
        new = torch.stack([anchor, weights, self.gradients, past.multiplicity.abs()])
        changing.copy_(either(valid, [new], [changing])[0])
        _split_into(self._buffers, self._joined, self._lengths)

    def _take(self, tensors: list[Tensor]) -> Tensor:
        every = shards.local_sample if shards.placement(tensors[0]) else _every
        parts = [every(t, *step) for t, step in zip(tensors, self._steps, strict=True)]
        return torch.cat(parts).to(self._joined.dtype)


def _every(tensor: Tensor, length: int, stride: int) -> Tensor:
    if tensor.is_contiguous():
        return tensor.as_strided((length,), (stride,))
    return tensor.take(torch.arange(0, length * stride, stride, device=tensor.device))


def _coprime(least: int, size: int) -> int:
    """A stride that shares no factor with any axis, and so visits all rows and columns alike."""
    stride = max(1, least)
    while _gcd(size, stride) > 1 and size:
        stride += 1
    return stride


def _gcd(a: int, b: int) -> int:
    return _gcd(b, a % b) if b else a  # the compiler cannot trace math.gcd


@opaque("Tensor(a!)[] buffers, Tensor joined, SymInt[] lengths", mutates=("buffers",))
def _split_into(buffers: list[Tensor], joined: Tensor, lengths: list[int]) -> None:
    torch.split_with_sizes_copy(joined, lengths, 1, out=buffers)
