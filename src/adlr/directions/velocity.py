"""Momentum as Caffe keeps it, with the rate inside the velocity."""

from adlr.directions import Move
from adlr.directions.sgd import Sgd
from adlr.tensors import rounding
from adlr.tensors.kernels import add_scaled, either, scale
from adlr.tensors.scalars import Flag, where


class Velocity(Sgd):
    def update(self, move: Move, valid: Flag) -> None:
        bucket, lr = move.bucket, move.lr
        for chunk in bucket.chunks():
            velocities = chunk.buffers("momentum_buffer")
            grads = either(valid, chunk.gradients(self.l2(bucket.group)), velocities)
            scale(velocities, where(valid, bucket.group["momentum"], 1.0))
            add_scaled(velocities, grads, where(valid, lr, 0.0))
            add_scaled(rounding.targets(chunk), velocities, where(valid, -1.0, 0.0))
