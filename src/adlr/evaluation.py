"""Readies a model to be scored on other weights than it trains with, and puts all back."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import update_bn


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


def forget_gathered(model: nn.Module) -> None:
    """Drops the copies of the weights that autocast and FSDP keep after a forward pass."""
    torch.clear_autocast_cache()
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for layer in model.modules():
            if isinstance(layer, fsdp.FSDPModule):
                layer.reshard()
            elif isinstance(layer, fsdp.FullyShardedDataParallel) and layer._is_root is not None:
                handle = layer._handle  # FSDP1 has no public call for this
                if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
                    fsdp._runtime_utils._reshard(layer, handle, True)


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
