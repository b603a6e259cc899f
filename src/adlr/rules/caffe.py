"""AdLR as its authors' Caffe solver runs it, which is not the rule in their paper.

From the fifth step, with v the velocity and s a rescaling of one tensor to its own range,

    a += mean over tensors of (1e-3 mean(s(g[t]) s(v[t-1])) + 1e-4 mean(s(v[t-1]) s(v[t-2]))) / 2

The rate is a, which starts at n0, or 0.01 n0 while a is not positive.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from adlr.directions import Direction
from adlr.rules import Measurement, OneRate, Run
from adlr.schedule import Clock
from adlr.tensors.buckets import Bucket, Buffers, zeros
from adlr.tensors.kernels import either
from adlr.tensors.scalars import Flag, Scalar, minimum, ratio, where
from adlr.tensors.shards import all_reduce, is_flat_shard, process_groups

FIRST_STEP = 5
GAMMAS = (1e-3, 1e-4)
FALLBACK = 0.01


class CaffeState(NamedTuple):
    rate: Scalar  # a: the solver keeps one per tensor, but only ever uses their mean
    signal: Scalar = 0.0


@dataclass(frozen=True)
class Caffe(OneRate):
    name: ClassVar[str] = "caffe"
    State: ClassVar[Any] = CaffeState
    sums: ClassVar[int] = 3
    buffer_names: ClassVar[tuple[str, ...]] = ("last_velocity",)

    def buffers(self, param: Tensor, weights: int) -> Buffers:
        if is_flat_shard(param):
            raise ValueError("FSDP1 merges the tensors that the caffe rule needs apart: use FSDP2")
        return {"last_velocity": zeros(param)}

    def measure(self, bucket: Bucket, share: Scalar, direction: Direction) -> list[Measurement]:
        groups = process_groups(bucket.params[0])
        rows = []
        # Shards agree on their ranges in one message, so they go as one chunk.
        for chunk in [bucket] if groups else bucket.chunks():
            tensors = (
                chunk.gradients(direction.l2(bucket.group)),
                chunk.buffers("momentum_buffer"),
                chunk.buffers("last_velocity"),
            )
            triples = [torch.stack(triple).reshape(3, -1) for triple in zip(*tensors, strict=True)]
            for param, (g, v, last) in zip(chunk.params, _rescale(triples, groups), strict=True):
                sums = torch.stack([g @ v, v @ last, g.new_full((), len(g))])
                rows.append(sums / max(1, param.numel()))

        def remember(_: CaffeState, valid: Flag) -> None:
            for chunk in bucket.chunks():
                last = chunk.buffers("last_velocity")
                torch._foreach_copy_(last, either(valid, chunk.buffers("momentum_buffer"), last))

        return [Measurement(torch.stack(rows).sum(0), bucket.params[0], remember)]

    def advance(self, state: CaffeState, sums: list[Scalar], run: Run) -> CaffeState:
        newer, older, tensors = sums
        change = ratio(GAMMAS[0] * newer + GAMMAS[1] * older, 2 * tensors)
        rate = state.rate + where(run.clock.step >= FIRST_STEP, change, 0.0)
        return CaffeState(minimum(rate, run.max_lr), ratio(newer, tensors))

    def rate(self, state: CaffeState, clock: Clock) -> Scalar:
        return where(state.rate > 0, state.rate, FALLBACK * clock.first_lr) * (
            clock.peak_lr / clock.first_lr
        )


def _rescale(triples: list[Tensor], groups: list[dist.ProcessGroup]) -> list[Tensor]:
    """Maps each row, in place, from its range onto [-1, 1], or the half that has its one sign.

    A constant row has no range, and becomes 0.
    """
    bounds = torch.stack(
        [
            torch.stack([-rows.amin(1), rows.amax(1)])
            if rows.numel()
            else rows.new_full((2, 3), -torch.inf)
            for rows in triples
        ]
    )
    for group in groups:
        bounds = all_reduce(bounds, group, dist.ReduceOp.MAX)
    low, high = -bounds[:, 0, :, None], bounds[:, 1, :, None]
    varies = high > low
    bottom, top = -(varies & (low < 0)).to(low.dtype), (varies & (high > 0)).to(low.dtype)
    spans = torch.where(varies, (high - low) / (top - bottom), 1.0)
    torch._foreach_sub_(triples, low.unbind())
    torch._foreach_div_(triples, spans.unbind())
    torch._foreach_add_(triples, bottom.unbind())
    return triples
