"""AdLR as printed: Eq. 3, 4 and 5 of Georgakopoulos and Plagianakos (2017).

    rate += γ1 c[t] + γ2 c[t-1];  if rate < 0: rate = γ3 n0

where c[t] compares gradients t and t-1. With momentum it usually diverges.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from adlr.checks import require_choice, require_range
from adlr.directions import Direction
from adlr.rules import Measurement, OneRate, Run
from adlr.schedule import Clock
from adlr.tensors.buckets import Bucket, Buffers, zeros
from adlr.tensors.kernels import either
from adlr.tensors.reductions import flatten
from adlr.tensors.scalars import Flag, Scalar, minimum, ratio, sqrt, where


class PaperState(NamedTuple):
    rate: Scalar
    signal: Scalar = 0.0  # c[t]


@dataclass(frozen=True)
class Paper(OneRate):
    gamma1: float = 1e-2
    gamma2: float = 1e-3
    gamma3: float = 1e-2
    product: str = "cosine"

    name: ClassVar[str] = "paper"
    State: ClassVar[Any] = PaperState
    sums: ClassVar[int] = 3
    buffer_names: ClassVar[tuple[str, ...]] = ("last_grad",)

    def __post_init__(self) -> None:
        for gamma in ("gamma1", "gamma2", "gamma3"):
            require_range(gamma, getattr(self, gamma))
        require_choice("product", self.product, ("cosine", "raw"))

    def buffers(self, param: Tensor, weights: int) -> Buffers:
        return {"last_grad": zeros(param)}

    def measure(self, bucket: Bucket, share: Scalar, direction: Direction) -> list[Measurement]:
        rows, l2 = [], direction.l2(bucket.group)
        for chunk in bucket.chunks():
            now = flatten(chunk.gradients(l2))
            last = flatten(chunk.buffers("last_grad"))
            rows.append(torch.stack([now @ last, now @ now, last @ last]))

        def remember(_: PaperState, valid: Flag) -> None:
            for chunk in bucket.chunks():
                last = chunk.buffers("last_grad")
                torch._foreach_copy_(last, either(valid, chunk.gradients(l2), last))

        return [Measurement(torch.stack(rows).sum(0), bucket.params[0], remember)]

    def advance(self, state: PaperState, sums: list[Scalar], run: Run) -> PaperState:
        product, now, last = sums
        signal = ratio(product, sqrt(now) * sqrt(last)) if self.product == "cosine" else product
        rate = state.rate + self.gamma1 * signal + self.gamma2 * state.signal
        rate = where(rate < 0, self.gamma3 * run.clock.first_lr, rate)
        return PaperState(minimum(rate, run.max_lr), signal)

    def rate(self, state: PaperState, clock: Clock) -> Scalar:
        return state.rate * (clock.peak_lr / clock.first_lr)
