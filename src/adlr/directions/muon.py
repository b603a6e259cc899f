"""Muon (Jordan et al., 2024) for hidden matrices, and AdamW for every other parameter."""

import torch
from torch import Tensor

from adlr.batches import Batch, Buffers, Group, wide, zeros
from adlr.directions.adamw import AdamW
from adlr.hardware import has_fast_bfloat16
from adlr.kernels import add_scaled, blend, either, scale
from adlr.matrices import is_hidden_by_shape, is_matrix
from adlr.scalars import Flag, Scalar, where
from adlr.shards import is_flat_shard, part_of, whole

QUINTIC = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
TINY = 1e-12  # a smaller norm may have underflowed, and the iteration explodes above a norm of 1
RMS = 0.2  # of an update: about AdamW's, so that one rate serves both
STACK = 2**16  # elements in a stack of equal matrices: larger ones are faster one by one
SMALL = 2**12  # elements in a matrix up to which float32 is as fast as bfloat16


def is_orthogonalised(param: Tensor, group: Group) -> bool:
    if group["muon"] is None:
        return is_hidden_by_shape(param)
    return bool(group["muon"]) and is_matrix(param)


class Muon(AdamW):
    step_size: float | None = RMS

    def buffers(self, param: Tensor, group: Group) -> Buffers:
        if is_flat_shard(param):
            raise ValueError("FSDP1 flattens the matrices that Muon needs whole: use FSDP2")
        if is_orthogonalised(param, group):
            return {"momentum_buffer": zeros(param)}
        return super().buffers(param, group)

    def momentum(self, group: Group) -> float:
        return super().momentum(group) if group["muon"] is False else float(group["momentum"])

    def update(self, batch: Batch, lr: Scalar, valid: Flag) -> None:
        if "exp_avg" in batch.states[0]:
            super().update(batch, lr, valid)
            return
        for alike in batch.split(lambda param, _: tuple(param.shape)):
            for chunk in alike.chunks(STACK):
                _update_alike(chunk, where(valid, lr, 0.0), valid)


def _update_alike(batch: Batch, lr: Scalar, valid: Flag) -> None:
    beta, first = batch.group["momentum"], batch.params[0]
    momenta = [state["momentum_buffer"] for state in batch.states]
    grads = either(valid, [grad.to(wide(grad.dtype)) for grad in batch.grads], momenta)
    blend(batch.local(momenta), batch.local(grads), 1 - beta)
    dtype = _working_dtype(first)
    ahead = [whole(g.lerp(m, beta).to(dtype)) for g, m in zip(grads, momenta, strict=True)]
    matrices = (torch.stack(ahead) if len(ahead) > 1 else ahead[0][None]).flatten(2)
    updates = [part_of(u.reshape(first.shape), first) for u in orthogonalise(matrices)]
    weights = batch.local(batch.params)
    scale(weights, 1 - lr * batch.group["weight_decay"])
    add_scaled(weights, updates, -lr * RMS * max(matrices.shape[1:]) ** 0.5)


def _working_dtype(matrix: Tensor) -> torch.dtype:
    if (
        matrix.dtype != torch.float64
        and matrix.numel() > SMALL
        and has_fast_bfloat16(matrix.device)
    ):
        return torch.bfloat16
    return wide(matrix.dtype)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps on a stack of matrices, which bring singular values near 1."""
    a, b, c = QUINTIC
    tall, alone = matrices.shape[1] > matrices.shape[2], len(matrices) == 1
    x, add_product = (matrices[0], torch.addmm) if alone else (matrices, torch.baddbmm)
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(TINY)
    for _ in range(ITERATIONS):
        gram = x.mT @ x if tall else x @ x.mT
        factor = add_product(gram, gram, gram, beta=b, alpha=c)
        x = add_product(x, x, factor, beta=a) if tall else add_product(x, factor, x, beta=a)
    return x.view_as(matrices)
