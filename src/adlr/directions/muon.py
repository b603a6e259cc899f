"""Muon (Jordan et al., 2024) for hidden matrices, and AdamW for every other parameter."""

from collections.abc import Iterator

import torch
from torch import Tensor

from adlr.directions import Move
from adlr.directions.adamw import AdamW
from adlr.directions.orthogonal import orthogonalise
from adlr.tensors import rounding
from adlr.tensors.buckets import GPU_CHUNK, Bucket, Buffers, Group, wide, zeros
from adlr.tensors.hardware import has_fast_bfloat16
from adlr.tensors.kernels import add_scaled, blend, either
from adlr.tensors.matrices import is_hidden_by_shape, is_matrix, looks_stacked
from adlr.tensors.scalars import Flag, Scalar, where
from adlr.tensors.shards import is_flat_shard, rank_count, shard_of, share_out, whole

RMS = 0.2  # of an update: about AdamW's, so that one rate serves both
STACK = 2**16  # elements in a stack of equal matrices on the CPU: larger ones are faster one by one
SHARED_STACK = 2**28  # the same at most where ranks share them out, since each holds them all
SMALL = 2**12  # elements in a matrix up to which float32 is as fast as bfloat16


class Muon(AdamW):
    def __init__(self) -> None:
        self.stacks: dict[Tensor, bool] = {}  # what a module shows; elsewhere shapes decide

    def orthogonalises(self, param: Tensor, group: Group) -> bool:
        if group.get("use_fallback"):  # timm's mark
            return False
        choice = group["muon"]
        if isinstance(choice, tuple):  # by place, which holds if a framework swaps the parameters
            places = zip(group["params"], choice, strict=False)
            choice = next((flag for weight, flag in places if weight is param), None)
        return is_hidden_by_shape(param) if choice is None else bool(choice) and is_matrix(param)

    def buffers(self, param: Tensor, group: Group, old: Buffers) -> Buffers:
        if is_flat_shard(param):
            raise ValueError("FSDP1 flattens the matrices that Muon needs whole: use FSDP2")
        if "momentum_buffer" in old or ("exp_avg" not in old and self.orthogonalises(param, group)):
            return {"momentum_buffer": zeros(param)}
        return super().buffers(param, group, old)

    def momentum(self, group: Group) -> float:
        return super().momentum(group) if group["muon"] is False else float(group["momentum"])

    def chunks(self, bucket: Bucket) -> Iterator[Bucket]:
        if "exp_avg" in bucket.states[0]:
            yield from super().chunks(bucket)
            return
        for alike in bucket.split(lambda param, _: (*param.shape, self._is_stack(param))):
            first = alike.params[0]
            one_for_each_rank = min(first.numel() * rank_count(first), SHARED_STACK)
            yield from alike.chunks(max(one_for_each_rank, STACK if first.is_cpu else GPU_CHUNK))

    def update(self, move: Move, valid: Flag) -> None:
        bucket, lr, share, _ = move
        if "exp_avg" in bucket.states[0]:
            super().update(move, valid)
        else:
            beta, stacked = share * bucket.group["momentum"], self._is_stack(bucket.params[0])
            lr = where(valid, lr, 0.0)
            if bucket.group["weight_decay"]:
                rounding.decay(bucket, lr * move.weight_decay)
            _update_alike(bucket, stacked, lr, beta, valid)

    def _is_stack(self, param: Tensor) -> bool:
        return param.ndim == 3 and self.stacks.get(param, looks_stacked(param))


def _update_alike(bucket: Bucket, stacked: bool, lr: Scalar, beta: Scalar, valid: Flag) -> None:
    first = bucket.params[0]
    momenta = [state["momentum_buffer"] for state in bucket.states]
    grads = either(valid, [grad.to(wide(grad.dtype)) for grad in bucket.grads], momenta)
    blend(bucket.local(momenta), bucket.local(grads), 1 - beta)
    dtype = _working_dtype(first)
    look_back = beta if bucket.group.get("nesterov", True) else 1.0
    ahead = [whole(g.lerp(m, look_back).to(dtype)) for g, m in zip(grads, momenta, strict=True)]
    joined = torch.stack(ahead) if len(ahead) > 1 else ahead[0][None]
    matrices = joined.flatten(0, 1) if stacked else joined.flatten(2)
    updates = share_out(orthogonalise, matrices, first).reshape(joined.shape)
    targets, size = rounding.targets(bucket), RMS * max(matrices.shape[1:]) ** 0.5
    if not updates.is_cpu and rank_count(first) == 1:  # one launch adds all if the dtypes agree
        updates = updates.to(targets[0].dtype)
    add_scaled(targets, [shard_of(update, first) for update in updates], lr * -size)


def _working_dtype(matrix: Tensor) -> torch.dtype:
    if (
        matrix.dtype != torch.float64
        and matrix.numel() > SMALL
        and has_fast_bfloat16(matrix.device)
    ):
        return torch.bfloat16
    return wide(matrix.dtype)
