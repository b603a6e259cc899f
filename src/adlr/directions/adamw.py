"""Adam's direction with decoupled weight decay, as in `torch.optim.AdamW`."""

from typing import Any

import torch
from torch import Tensor

from adlr.batches import Batch, Buffers, Group
from adlr.kernels import aligned, fused
from adlr.scalars import Flag, Scalar


class AdamW:
    step_size: float | None = 1.0

    def buffers(self, param: Tensor, group: Group) -> Buffers:
        # Squares of ordinary gradients underflow in float16; bfloat16 has float32's range.
        dtype = torch.float32 if param.dtype == torch.float16 else param.dtype
        return {
            "step": torch.zeros((), dtype=torch.float32, device=param.device),
            "exp_avg": torch.zeros_like(param, dtype=dtype),
            "exp_avg_sq": torch.zeros_like(param, dtype=dtype),
        }

    def l2(self, group: Group) -> float:
        return 0.0

    def momentum(self, group: Group) -> float:
        return float(group["betas"][0])

    def update(self, batch: Batch, lr: Scalar, valid: Flag) -> None:
        group = batch.group
        tensors = batch.local(batch.params), batch.local(batch.grads)
        buffers = map(batch.buffers, ("exp_avg", "exp_avg_sq", "step"))
        numbers = *group["betas"], group["eps"], group["weight_decay"]
        _adamw(lr, valid, *tensors, *buffers, *map(float, numbers))


@fused(
    "Tensor(a!)[] weights, Tensor[] grads, Tensor(b!)[] means, Tensor(c!)[] squares, "
    "Tensor(d!)[] steps, float beta1, float beta2, float eps, float decay",
    mutates=("weights", "means", "squares", "steps"),
)
def _adamw(
    lr: Any,
    skip: Tensor | None,
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
) -> None:
    taken = torch.ones_like(steps[0]) if skip is None else 1 - skip
    torch._foreach_add_(steps, [taken] * len(steps))
    for w, g, m, v, t in aligned(weights, grads, means, squares, steps):
        torch._fused_adamw_(
            w,
            g,
            m,
            v,
            [],
            t,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            weight_decay=decay,
            amsgrad=False,
            maximize=False,
            found_inf=skip,
        )
