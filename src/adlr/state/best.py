"""The copy of the model that had the lowest validation loss."""

import io
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import TypedDict

import torch
from torch import Tensor, nn

from adlr.tensors.buckets import Buffers
from adlr.tensors.shards import is_flat_shard, placement

WEIGHTS = "best_weights"  # a parameter's key for its copy
WRAPPERS = re.compile(r"\b(module|_orig_mod)\.")  # what DDP and `torch.compile` add to a name


class Best(TypedDict):
    loss: float
    step: int
    first_check: int  # the steps of the first check after any training, and of the last
    last_check: int
    rest: bytes | None  # of the model; as bytes, which every kind of checkpoint saves whole


def none_yet() -> Best:
    return Best(loss=math.inf, step=0, first_check=0, last_check=0, rest=None)


def new_copy(param: Tensor) -> Buffers:
    """On the host, to spare a GPU's memory, but for a DTensor, which is bound to its mesh."""
    return {WEIGHTS: param.detach().to(param.device if placement(param) else "cpu", copy=True)}


def has_copy(param: Tensor, state: Buffers) -> bool:
    return WEIGHTS in state and state[WEIGHTS].shape == param.shape


@torch.no_grad()
def record(
    best: Best,
    loss: float,
    step: int,
    model: nn.Module,
    params: list[Tensor],
    states: Mapping[Tensor, Buffers],
) -> None:
    """Notes a check, and copies the model if it is the best. `params` are the optimizer's."""
    best["first_check"], best["last_check"] = best["first_check"] or step, step
    if not (math.isfinite(loss) and loss <= best["loss"]):
        return
    for param in params:
        if WEIGHTS in states.get(param, {}):
            states[param][WEIGHTS].copy_(param)
    left_out = {*params, *_frozen_for_good(model)}
    rest = {k: v.detach().cpu() for k, v in _tensors(model).items() if v not in left_out}
    torch.save(rest, file := io.BytesIO())
    best["loss"], best["step"], best["rest"] = loss, step, file.getvalue()


@torch.no_grad()
def restore_rest(best: Best, model: nn.Module) -> None:
    """Puts back the buffers, and the weights that change by other means."""
    kept, tensors = torch.load(io.BytesIO(best["rest"] or b""), weights_only=True), _tensors(model)
    if missing := kept.keys() - tensors.keys():
        raise ValueError(f"this is not the model that was validated: it has no {min(missing)}")
    for name, values in kept.items():
        if tensors[name].shape == values.shape:
            tensors[name].copy_(values)
        else:  # some buffers grow, such as those of quantisation's observers
            tensors[name].data = values.to(tensors[name].device)


def _frozen_for_good(model: nn.Module) -> list[Tensor]:
    """Frozen weights, but for those that mirror trained ones, as a teacher's or an average's do."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    trained = Counter(weight.shape for weight in model.parameters() if weight.requires_grad)
    surplus = Counter(weight.shape for weight in frozen) - trained
    return [weight for weight in frozen if weight.shape in surplus]


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Those that a `state_dict` would hold and that are not sharded, without gathering any."""
    found: dict[str, Tensor] = dict(model.named_parameters())
    for path, layer in model.named_modules():
        for name, buffer in layer.named_buffers(path, recurse=False):
            if name.rpartition(".")[2] not in layer._non_persistent_buffers_set:
                found[name] = buffer
    whole = {k: v for k, v in found.items() if not (placement(v) or is_flat_shard(v))}
    return {WRAPPERS.sub("", name): tensor for name, tensor in whole.items()}
