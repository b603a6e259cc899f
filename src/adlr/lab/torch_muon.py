"""torch's Muon as a rival for a whole model: it takes matrices alone, so AdamW gets the rest."""

from typing import Any

import torch
from torch import Tensor, nn

from adlr.tensors.matrices import hidden_matrices


class MuonWithAdamW:
    """Both at one rate, with Muon's update scaled to the size of AdamW's."""

    def __init__(
        self, model: nn.Module, lr: float, weight_decay: float = 0.1, **options: Any
    ) -> None:
        hidden = hidden_matrices(model)
        self.model = model
        self.views = {w: _matrix(w.detach(), w) for w in model.parameters() if w in hidden}
        if not self.views:
            raise ValueError("the model has no hidden matrix for Muon")
        rest = {"params": [weight for weight in model.parameters() if weight not in hidden]}
        options = {"adjust_lr_fn": "match_rms_adamw"} | options
        self.parts: tuple[torch.optim.Optimizer, ...] = (
            torch.optim.Muon(self.views.values(), lr, weight_decay, **options),
            torch.optim.AdamW([rest], lr, weight_decay=weight_decay),
        )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.param_groups]

    def zero_grad(self) -> None:
        self.model.zero_grad()

    def step(self) -> None:
        for weight, view in self.views.items():
            view.grad = None if weight.grad is None else _matrix(weight.grad, weight)
        for part in self.parts:
            part.step()

    def state_dict(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)


def _matrix(tensor: Tensor, weight: Tensor) -> Tensor:
    """Flattens in the weight's memory order, so that of the weight itself it is a view."""
    inner = sorted(range(1, weight.ndim), key=weight.stride, reverse=True)
    return tensor.permute(0, *inner).flatten(1)
