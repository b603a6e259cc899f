"""The fixed sample of a large model's weights on which `drift` takes its products."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from adlr.tensors.buckets import CHUNK, Bucket, Buffers
from adlr.tensors.matrices import is_vocabulary
from adlr.tensors.rounding import ROUNDING_ERROR, is_compensated
from adlr.tensors.shards import is_flat_shard, placement, process_groups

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


def sample_of(param: Tensor, weights: int) -> Tensor:
    """What is sampled of one parameter, in a model with this many weights."""
    return thin(param) if weights > LARGE and (param.ndim > 1 or is_flat_shard(param)) else param


class Sample(NamedTuple):
    bucket: Bucket
    stride: int

    @property
    def multiplicity(self) -> float:
        """How many weights each sampled one stands for, in a sum over the ranks.

        A sample along the axis that a parameter is split on is whole on every rank.
        """
        param, anchor = self.bucket.params[0], self.bucket.states[0]["anchor"]
        whole_in = set(process_groups(param)) - set(process_groups(anchor))
        return self.stride / math.prod([group.size() for group in whole_in])

    def weights(self) -> list[Tensor]:
        weights = self._views(self.bucket.params)
        if not is_compensated(self.bucket):
            return weights
        errors = self._views([state[ROUNDING_ERROR] for state in self.bucket.states])
        return [weight.float() + error for weight, error in zip(weights, errors, strict=True)]

    def gradients(self) -> list[Tensor]:
        return self._views([g.to_dense() if g.is_sparse else g for g in self.bucket.grads])

    def _views(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.bucket.local([thin(t) for t in tensors] if self.stride > 1 else tensors)


def samples(bucket: Bucket) -> Iterator[Sample]:
    def kind(param: Tensor, state: Buffers) -> Any:
        return _stride(param, state), placement(state["anchor"]), is_vocabulary(param)

    for part in bucket.split(kind):
        stride = _stride(part.params[0], part.states[0])
        for chunk in part.chunks(CHUNK * stride):
            yield Sample(chunk, stride)


def _stride(param: Tensor, state: Buffers) -> int:
    whole = state["anchor"].shape == param.shape
    return 1 if whole else min(STRIDE, max(param.shape[1:] or param.shape))
