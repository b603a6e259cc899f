"""A running average of the weights, which stands in for annealing in a run with no known end."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import update_bn

from adlr.tensors.buckets import Bucket, Buffers, zeros
from adlr.tensors.kernels import blend
from adlr.tensors.scalars import Flag, Scalar, where
from adlr.tensors.shards import from_every_rank, is_flat_shard

AVERAGE = "average"
RECENCY = 4  # step t counts as t**4, so the average spans about the last fifth of the run


def new_average(param: Tensor) -> Buffers:
    return {AVERAGE: zeros(param).copy_(param)}


def update_averages(bucket: Bucket, step: Scalar, valid: Flag) -> None:
    weight = where(valid, (RECENCY + 1) / (RECENCY + step), 0.0)
    for chunk in bucket.chunks():
        blend(chunk.buffers(AVERAGE), chunk.local(chunk.params), weight)


@torch.no_grad()
def put_averages(
    params: list[Tensor], states: Mapping[Tensor, Buffers], shard_group: dist.ProcessGroup | None
) -> None:
    own = [index for index, param in enumerate(params) if AVERAGE in states.get(param, {})]
    for index in own:
        params[index].copy_(states[params[index]][AVERAGE])
    if shard_group and not any(map(is_flat_shard, params)):  # ZeRO keeps each on one rank
        for index, rank in from_every_rank([(i, shard_group.rank()) for i in own], shard_group):
            dist.broadcast(params[index], group=shard_group, group_src=rank)


@contextmanager
def restoring(tensors: list[Tensor]) -> Iterator[None]:
    before = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, values in zip(tensors, before, strict=True):
                tensor.copy_(values)


@contextmanager
def ready_to_evaluate(model: nn.Module, batches: Iterable[Any] | None) -> Iterator[None]:
    """Evaluation mode, and batch norm's statistics for the weights that the model has now."""
    modes = {layer: layer.training for layer in model.modules()}
    norms = [layer for layer in modes if isinstance(layer, _BatchNorm)]
    statistics = [buffer for layer in norms for buffer in layer.buffers()]
    if statistics and batches is None:
        raise ValueError("this model has batch norm: pass some training batches for its statistics")
    try:
        with restoring(statistics):
            if statistics:
                update_bn(batches if batches is not None else [], _TakingDictionaries(model))
                if not any(layer.num_batches_tracked for layer in norms):
                    raise ValueError("the batches for batch norm's statistics are empty")
            model.eval()
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


class _TakingDictionaries(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any) -> Any:
        device = next(self.model.parameters()).device
        if isinstance(batch, Mapping):
            return self.model(**{name: _moved(value, device) for name, value in batch.items()})
        return self.model(_moved(batch, device))


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value
