"""torch's Muon as a rival for a whole model: it takes matrices alone, so AdamW gets the rest."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from adlr.tensors.hardware import has_fast_bfloat16
from adlr.tensors.matrices import hidden_matrices, is_hidden_by_shape


class MuonWithAdamW:
    """Both at one rate, with Muon's update scaled to the size of AdamW's."""

    def __init__(self, params: Any, lr: float = 1e-3, weight_decay: float = 0.1, **options: Any):
        module = isinstance(params, nn.Module)
        self.weights = list(params.parameters() if module else params)
        hidden = hidden_matrices(params) if module else {*filter(is_hidden_by_shape, self.weights)}
        self.views = {w: _matrix(w.detach(), w) for w in self.weights if w in hidden}
        if not self.views:
            raise ValueError("the model has no hidden matrix for Muon")
        rest = {"params": [weight for weight in self.weights if weight not in hidden]}
        fused = not any(weight.is_complex() for weight in self.weights)
        options = {"adjust_lr_fn": "match_rms_adamw"} | options
        self.parts: tuple[torch.optim.Optimizer, ...] = (
            torch.optim.Muon(self.views.values(), lr, weight_decay, **options),
            torch.optim.AdamW([rest], lr, weight_decay=weight_decay, fused=fused),
        )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.param_groups]

    def zero_grad(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def step(self) -> None:
        for weight, view in self.views.items():
            view.grad = None if weight.grad is None else _matrix(weight.grad, weight)
        muon, adamw = self.parts
        with nullcontext() if has_fast_bfloat16(self.weights[0].device) else _InFloat32():
            muon.step()
        adamw.step()

    def state_dict(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)


class _InFloat32(TorchFunctionMode):
    """torch's Muon always iterates in bfloat16, which takes ten times as long if it is emulated."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to and kwargs and kwargs.get("dtype") is torch.bfloat16:
            kwargs = kwargs | {"dtype": torch.float32}
        return func(*args, **kwargs or {})


def _matrix(tensor: Tensor, weight: Tensor) -> Tensor:
    """Flattens in the weight's memory order, so that of the weight itself it is a view."""
    inner = sorted(range(1, weight.ndim), key=weight.stride, reverse=True)
    return tensor.permute(0, *inner).flatten(1)
