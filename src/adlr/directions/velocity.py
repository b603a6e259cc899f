"""Momentum as Caffe keeps it, with the rate inside the velocity."""

from adlr.batches import Batch
from adlr.directions.sgd import Sgd
from adlr.kernels import add_scaled, either, scale
from adlr.scalars import Flag, Scalar, where


class Velocity(Sgd):
    def update(self, batch: Batch, lr: Scalar, valid: Flag) -> None:
        for chunk in batch.chunks():
            velocities = chunk.buffers("momentum_buffer")
            grads = either(valid, chunk.gradients(self.l2(batch.group)), velocities)
            scale(velocities, where(valid, batch.group["momentum"], 1.0))
            add_scaled(velocities, grads, where(valid, lr, 0.0))
            add_scaled(chunk.local(chunk.params), velocities, where(valid, -1.0, 0.0))
