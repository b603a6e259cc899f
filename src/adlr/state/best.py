"""The copy of the model that had the lowest validation loss."""

import io
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from adlr.tensors.buckets import Buffers
from adlr.tensors.shards import placement

WEIGHTS = "best_weights"


def new_copy(param: Tensor) -> Buffers:
    """On the host, to spare a GPU's memory, but for a DTensor, which is bound to its mesh."""
    return {WEIGHTS: param.detach().to(param.device if placement(param) else "cpu", copy=True)}


def is_incomplete(states: Mapping[Tensor, Buffers], params: list[Tensor]) -> bool:
    return any(getattr(states[w].get(WEIGHTS), "shape", None) != w.shape for w in params)


@torch.no_grad()
def keep(states: Mapping[Tensor, Buffers]) -> None:
    for param, state in states.items():
        if isinstance(state, dict) and WEIGHTS in state:
            state[WEIGHTS].copy_(param)


def buffers_of(model: nn.Module) -> bytes | None:
    """As bytes, which every kind of checkpoint saves whole, whatever they hold."""
    if not (buffers := _persistent(model)):
        return None
    torch.save([buffer.detach().cpu() for buffer in buffers], file := io.BytesIO())
    return file.getvalue()


@torch.no_grad()
def put_buffers(model: nn.Module, saved: bytes | None) -> None:
    buffers = _persistent(model)
    kept = torch.load(io.BytesIO(saved), weights_only=True) if saved else []
    if len(kept) != len(buffers):
        raise ValueError(
            f"this model has {len(buffers)} buffers, and the one that was validated {len(kept)}"
        )
    for buffer, values in zip(buffers, kept, strict=True):
        buffer.resize_(values.shape).copy_(values)  # a quantisation observer's grow


def _persistent(model: nn.Module) -> list[Tensor]:
    return [
        buffer
        for layer in model.modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if name not in layer._non_persistent_buffers_set
    ]
