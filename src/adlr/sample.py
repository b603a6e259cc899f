"""The fixed sample of a large model's weights on which `drift` takes its products."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from adlr.batches import CHUNK, Batch, Buffers
from adlr.reductions import flatten

LARGE = 1_000_000  # a model with no more weights than this uses them all
SAMPLED = ("anchor", "measured_weight", "measured_grad")  # the buffers that hold a sample
STRIDE = 37  # a prime, so as not to beat with the sizes of heads and kernels


def thin(tensor: Tensor) -> Tensor:
    """A view of every 37th slice along the longest axis but the first, which FSDP2 shards.

    Logical indices choose it, so neither the memory layout nor the sharding can change it.
    """
    if tensor.ndim == 1:
        return tensor[::STRIDE]
    if tensor.ndim == 2:  # the same, in a third of the time
        return tensor[:, ::STRIDE]
    axis = 1 + tensor.shape[1:].index(max(tensor.shape[1:]))
    return tensor[(*[slice(None)] * axis, slice(None, None, STRIDE))]


class Sample(NamedTuple):
    batch: Batch
    stride: int  # how many weights each sampled one stands for

    def views(self, tensors: list[Tensor]) -> list[Tensor]:
        """This rank's sampled part of tensors that are shaped as the parameters are."""
        return self.batch.local([thin(t) for t in tensors] if self.stride > 1 else tensors)

    def flat(self, tensors: list[Tensor]) -> Tensor:
        return flatten(self.views(tensors))


def samples(batch: Batch) -> Iterator[Sample]:
    for part in batch.split(_stride):
        stride = _stride(part.params[0], part.states[0])
        for chunk in part.chunks(CHUNK * stride):
            yield Sample(chunk, stride)


def _stride(param: Tensor, state: Buffers) -> int:
    whole = state["anchor"].shape == param.shape
    return 1 if whole else min(STRIDE, max(param.shape[1:] or param.shape))
