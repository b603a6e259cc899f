"""What the built-in picture models have in common."""

from typing import Any

import torch
from torch import Tensor, nn


def mean_picture(pixels: Tensor) -> Tensor:
    """As a batch of one."""
    total = torch.zeros(1, *pixels.shape[1:])
    # In parts, so that the pixels never stand in memory as floats all at once.
    for part in pixels.split(256):
        total += part.float().sum(0)
    return total / len(pixels)


class Classifier(nn.Module):
    """Takes pixels from 0 to 255, and subtracts the training set's mean picture itself."""

    mean: Tensor

    def __init__(self, mean: Tensor, classes: tuple[str, ...]) -> None:
        super().__init__()
        self.classes = classes
        self.register_buffer("mean", mean.clone())

    def centred(self, pixels: Tensor) -> Tensor:
        centred = pixels.to(self.mean.dtype) - self.mean
        return centred.contiguous(memory_format=torch.channels_last)

    def penalties(self) -> list[tuple[Tensor, float]]:
        """Weights, and the multiple of each that is added to its gradient for every optimizer."""
        return []

    def groups(self, lr: float) -> list[dict[str, Any]]:
        """Parameter groups for the paper's baselines, SGD and Adam."""
        return [{"params": list(self.parameters()), "lr": lr}]
