"""Adam's direction with decoupled weight decay, as in `torch.optim.AdamW`."""

from typing import Any

import torch
from torch import Tensor

from adlr.directions import Direction, Move
from adlr.tensors import rounding
from adlr.tensors.buckets import Buffers, Group
from adlr.tensors.kernels import add_unless, aligned, fused, scale
from adlr.tensors.scalars import Flag, where


class AdamW(Direction):
    def buffers(self, param: Tensor, group: Group, old: Buffers) -> Buffers:
        # Squares of ordinary gradients underflow in float16; bfloat16 has float32's range.
        dtype = torch.float32 if param.dtype == torch.float16 else param.dtype
        names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group.get("amsgrad"))]
        step = torch.zeros((), dtype=torch.float32, device=param.device)
        return {"step": step, **{name: torch.zeros_like(param, dtype=dtype) for name in names}}

    def momentum(self, group: Group) -> float:
        return float(group["betas"][0])

    def update(self, move: Move, valid: Flag) -> None:
        bucket, lr, share, _ = move
        group, decay = bucket.group, move.weight_decay
        # The kernel takes no tensor for the decay, and does not see compensated weights.
        if isinstance(decay, Tensor) or (decay and rounding.is_compensated(bucket)):
            rounding.decay(bucket, where(valid, lr, 0.0) * decay)
            decay = 0.0
        tensors = rounding.targets(bucket), bucket.local(bucket.grads)
        buffers = map(bucket.buffers, ("exp_avg", "exp_avg_sq", "step"))
        peaks = bucket.buffers("max_exp_avg_sq") if "max_exp_avg_sq" in bucket.states[0] else []
        beta1, beta2, eps = map(float, (*group["betas"], group["eps"]))
        beta1, unread = (beta1, share) if isinstance(share, Tensor) else (beta1 * share, None)
        _adamw(lr, valid, *tensors, *buffers, peaks, unread, beta1, beta2, eps, decay)


@fused(
    "Tensor(a!)[] weights, Tensor[] grads, Tensor(b!)[] means, Tensor(c!)[] squares, "
    "Tensor(d!)[] steps, Tensor(e!)[] peaks, Tensor? share, float beta1, float beta2, float eps, "
    "float decay",
    mutates=("weights", "means", "squares", "steps", "peaks"),
)
def _adamw(
    lr: Any,
    taken: Tensor | None,
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    peaks: list[Tensor],
    share: Tensor | None,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
) -> None:
    skip = None if taken is None else 1 - taken
    # As a list, which every device adds quickly.
    torch._foreach_add_(steps, [torch.ones_like(steps[0]) if taken is None else taken] * len(steps))
    others = [squares, steps, peaks] if peaks else [squares, steps]
    for w, g, m, v, t, *peak in aligned(weights, grads, means, *others):
        if share is not None and skip is not None:
            _cut_momentum(m, g, share.to(skip.device), skip)
        torch._fused_adamw_(
            w,
            g,
            m,
            v,
            peak[0] if peak else [],
            t,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            weight_decay=decay,
            amsgrad=bool(peak),
            maximize=False,
            found_inf=skip,
        )


def _cut_momentum(means: list[Tensor], grads: list[Tensor], share: Tensor, skip: Tensor) -> None:
    """The kernel takes no tensor for `beta1`. After this it acts as with `share * beta1`.

    Its bias correction is still that for `beta1`, so a rule must wait until little of it is left.
    """
    scale(means, torch.where(skip > 0, 1.0, share))
    add_unless(skip, means, grads, 1 - share)
