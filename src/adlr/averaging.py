"""A running average of the weights, which stands in for annealing in a run with no known end."""

from torch import Tensor

from adlr.batches import Batch, Buffers, zeros
from adlr.kernels import blend
from adlr.scalars import Flag, Scalar, where

RECENCY = 4  # step t counts as t**4, so the average spans about the last fifth of the run


def new_average(param: Tensor) -> Buffers:
    return {"average": zeros(param).copy_(param)}


def update_averages(batch: Batch, step: Scalar, valid: Flag) -> None:
    weight = where(valid, (RECENCY + 1) / (RECENCY + step), 0.0)
    for chunk in batch.chunks():
        blend(chunk.buffers("average"), chunk.local(chunk.params), weight)
