"""A running average of the weights, which has less noise than the last ones."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import update_bn

from adlr.tensors.buckets import Bucket, Buffers, zeros
from adlr.tensors.kernels import blend
from adlr.tensors.scalars import Flag, Scalar, where
from adlr.tensors.shards import forget_gathered

AVERAGE = "average"
# Step t counts as t to one of these powers. With no decay the average must be the final answer, and
# spans the last tenth of the run. With one it can look back far, which helps against overfitting.
RECENCY, RECENCY_WITH_DECAY = 8, 2


def new_average(param: Tensor) -> Buffers:
    return {AVERAGE: zeros(param).copy_(param)}


def newest_share(step: Scalar, decay: Scalar, anneals: bool) -> Scalar:
    """As the rate decays there is less noise to remove, and the average nears the last weights."""
    power = where((decay < 1) | anneals, RECENCY_WITH_DECAY, RECENCY)
    return (power + decay) / (power + decay * step)


def update_averages(bucket: Bucket, share: Scalar, valid: Flag) -> None:
    weight = where(valid, share, 0.0)
    for chunk in bucket.chunks():
        blend(chunk.buffers(AVERAGE), chunk.local(chunk.params), weight)


@contextmanager
def restoring(tensors: list[Tensor]) -> Iterator[None]:
    before = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, values in zip(tensors, before, strict=True):
                tensor.copy_(values)


def has_batch_norm(model: nn.Module) -> bool:
    return bool(_statistics(model))


@contextmanager
def ready_to_evaluate(
    model: nn.Module, batches: Iterable[Any] | None, renew: bool = True
) -> Iterator[None]:
    """Evaluation mode. It can `renew` batch norm's statistics for the model's present weights."""
    modes = {layer: layer.training for layer in model.modules()}
    statistics = _statistics(model) if renew else []
    if statistics and batches is None:
        raise ValueError("this model has batch norm: pass some training batches for its statistics")
    try:
        with restoring(statistics):
            forget_gathered(model)
            if statistics:
                update_bn(batches if batches is not None else [], _TakingDictionaries(model))
                if not any(count for count in _statistics(model) if count.ndim == 0):
                    raise ValueError("the batches for batch norm's statistics are empty")
            model.eval()
            yield
    finally:
        forget_gathered(model)
        for layer, training in modes.items():
            layer.training = training


def _statistics(model: nn.Module) -> list[Tensor]:
    norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
    return [buffer for layer in norms for buffer in layer.buffers()]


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
