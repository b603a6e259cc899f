"""What the trainer expects of a model."""

import torch
from torch import Tensor, nn

from adlr.lab.data.pictures import Pictures


class Classifier(nn.Module):
    """Takes pixels from 0 to 255, and subtracts the training set's mean picture itself."""

    mean: Tensor

    def __init__(self, pictures: Pictures) -> None:
        super().__init__()
        self.register_buffer("mean", pictures.mean.clone())

    def centred(self, pixels: Tensor) -> Tensor:
        return (pixels.to(self.mean.dtype) - self.mean).contiguous(
            memory_format=torch.channels_last
        )

    def l2(self, name: str) -> float:
        """The multiple of this parameter that is added to its gradient, for every optimizer."""
        return 0.0

    def lr_multiplier(self, name: str) -> float:
        """For the optimizers with a constant rate."""
        return 1.0
