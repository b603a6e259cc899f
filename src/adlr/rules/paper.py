"""AdLR as printed: Eq. 3, 4 and 5 of Georgakopoulos and Plagianakos (2017).

    rate += γ1 c[t] + γ2 c[t-1];  if rate < 0: rate = γ3 n0

where c[t] compares gradients t and t-1. With momentum it usually diverges.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from adlr.batches import Batch, Buffers, zeros
from adlr.checks import require_choice, require_range
from adlr.directions import Direction
from adlr.kernels import either
from adlr.reductions import flatten
from adlr.rules import OneRate, Run
from adlr.scalars import Flag, Scalar, ratio, sqrt, where
from adlr.schedule import Clock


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
    lags: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for gamma in ("gamma1", "gamma2", "gamma3"):
            require_range(gamma, getattr(self, gamma))
        require_choice("product", self.product, ("cosine", "raw"))

    def start(self, first_lr: float) -> PaperState:
        return PaperState(first_lr)

    def buffers(self, param: Tensor, large: bool) -> Buffers:
        return {"last_grad": zeros(param)}

    def measure(self, batch: Batch, share: Scalar, direction: Direction) -> Tensor:
        rows = []
        for chunk in batch.chunks():
            now = flatten(chunk.gradients(direction.l2(batch.group)))
            last = flatten(chunk.buffers("last_grad"))
            rows.append(torch.stack([now @ last, now @ now, last @ last]))
        return torch.stack(rows).sum(0)

    def advance(self, state: PaperState, sums: list[Scalar], run: Run) -> PaperState:
        product, now, last = sums
        signal = ratio(product, sqrt(now) * sqrt(last)) if self.product == "cosine" else product
        rate = state.rate + self.gamma1 * signal + self.gamma2 * state.signal
        return PaperState(where(rate < 0, self.gamma3 * run.clock.first_lr, rate), signal)

    def remember(self, batch: Batch, state: PaperState, direction: Direction, valid: Flag) -> None:
        for chunk in batch.chunks():
            last = chunk.buffers("last_grad")
            now = chunk.gradients(direction.l2(batch.group))
            torch._foreach_copy_(last, either(valid, now, last))

    def rate(self, state: PaperState, clock: Clock) -> Scalar:
        return state.rate * clock.warmth
