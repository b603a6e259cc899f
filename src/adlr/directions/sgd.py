"""Heavy-ball momentum, as in `torch.optim.SGD`."""

from typing import Any

import torch
from torch import Tensor

from adlr.directions import Direction, Move
from adlr.tensors import rounding
from adlr.tensors.buckets import Buffers, Group, zeros
from adlr.tensors.kernels import aligned, fused
from adlr.tensors.scalars import Flag


class Sgd(Direction):
    step_size: float | None = None

    def buffers(self, param: Tensor, group: Group, old: Buffers) -> Buffers:
        # Never 16 bits wide: torch's fused CPU kernel gives wrong values for bfloat16.
        return {"momentum_buffer": zeros(param)}

    def l2(self, group: Group) -> float:
        return float(group["weight_decay"])

    def momentum(self, group: Group) -> float:
        return float(group["momentum"])

    def update(self, move: Move, valid: Flag) -> None:
        bucket, lr = move.bucket, move.lr
        group, grads, l2 = bucket.group, bucket.local(bucket.grads), self.l2(bucket.group)
        if l2 and rounding.is_compensated(bucket):  # the kernel does not see the weights then
            grads, l2 = bucket.gradients(l2), 0.0
        tensors = rounding.targets(bucket), grads, bucket.buffers("momentum_buffer")
        _sgd(lr, valid, *tensors, self.momentum(group), l2, bool(group.get("nesterov")))


@fused(
    "Tensor(a!)[] weights, Tensor[] grads, Tensor(b!)[] buffers, float momentum, float l2, "
    "bool nesterov",
    mutates=("weights", "buffers"),
)
def _sgd(
    lr: Any,
    taken: Tensor | None,
    weights: list[Tensor],
    grads: list[Tensor],
    buffers: list[Tensor],
    momentum: float,
    l2: float,
    nesterov: bool,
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
            nesterov=nesterov,
            maximize=False,
            is_first_step=False,
            found_inf=None if taken is None else 1 - taken,
        )
