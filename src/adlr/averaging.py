"""A running average of the weights, which has less noise than the last ones."""

from collections.abc import Mapping

import torch
from torch import Tensor

from adlr.tensors.buckets import Bucket, Buffers, Group, members, zeros
from adlr.tensors.kernels import blend
from adlr.tensors.scalars import Scalar, where
from adlr.tensors.shards import local

AVERAGE = "average"
# Step t counts as t to one of these powers. With no decay the average must be the final answer, and
# spans the last tenth of the run. With one it can look back far, which helps against overfitting.
RECENCY, RECENCY_WITH_DECAY = 8, 2


def new_average(param: Tensor) -> Buffers:
    return {AVERAGE: zeros(param).copy_(param)}


def weight_of_step(step: Scalar, decay: Scalar, anneals: bool) -> Scalar:
    """As the rate decays there is less noise to remove, and the average nears the last weights."""
    power = where((decay < 1) | anneals, RECENCY_WITH_DECAY, RECENCY)
    return (power + decay) / (power + decay * step)


def update_averages(
    buckets: list[Bucket], groups: list[Group], states: Mapping[Tensor, Buffers], weight: Scalar
) -> None:
    for chunk in (chunk for bucket in buckets for chunk in bucket.chunks()):
        blend(chunk.buffers(AVERAGE), chunk.local(chunk.params), weight)
    for param, _ in members(groups):  # or one that seldom has a gradient would lag far behind
        if param.grad is None and AVERAGE in states.get(param, {}):
            blend([local(states[param][AVERAGE])], [local(param)], weight)


@torch.no_grad()
def restart_averages(groups: list[Group], states: Mapping[Tensor, Buffers]) -> None:
    for param, _ in members(groups):
        if AVERAGE in states.get(param, {}):
            states[param][AVERAGE].copy_(param)
