"""Heavy-ball momentum, as in `torch.optim.SGD`."""

from typing import Any

import torch
from torch import Tensor

from adlr.batches import Batch, Buffers, Group, zeros
from adlr.kernels import aligned, fused
from adlr.scalars import Flag, Scalar


class Sgd:
    step_size: float | None = None

    def buffers(self, param: Tensor, group: Group) -> Buffers:
        # Never 16 bits wide: torch's fused CPU kernel gives wrong values for bfloat16.
        return {"momentum_buffer": zeros(param)}

    def l2(self, group: Group) -> float:
        return float(group["weight_decay"])

    def momentum(self, group: Group) -> float:
        return float(group["momentum"])

    def update(self, batch: Batch, lr: Scalar, valid: Flag) -> None:
        tensors = (
            batch.local(batch.params),
            batch.local(batch.grads),
            batch.buffers("momentum_buffer"),
        )
        _sgd(lr, valid, *tensors, self.momentum(batch.group), self.l2(batch.group))


@fused(
    "Tensor(a!)[] weights, Tensor[] grads, Tensor(b!)[] buffers, float momentum, float l2",
    mutates=("weights", "buffers"),
)
def _sgd(
    lr: Any,
    skip: Tensor | None,
    weights: list[Tensor],
    grads: list[Tensor],
    buffers: list[Tensor],
    momentum: float,
    l2: float,
) -> None:
    for w, g, b in aligned(weights, grads, buffers):
        torch._fused_sgd_(
            w,
            g,
            b if momentum else [],
            lr=lr,
            momentum=momentum,
            weight_decay=l2,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,
            found_inf=skip,
        )
