"""Caffe's local response normalisation within a channel, which is not `nn.LocalResponseNorm`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ALPHA, BETA = 5e-5, 0.75


def within_channel_lrn(x: Tensor) -> Tensor:
    """x / (1 + α mean(x²))^β over each 3 x 3 patch, zero-padded."""
    result: Tensor = _Lrn.apply(x)
    return result


class _Lrn(torch.autograd.Function):
    """With its own gradient, which takes half of autograd's passes over memory."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        base = _patch_means(x * x, offset=1.0)
        root = base.rsqrt()
        scale = root.sqrt().mul_(root)  # base ** -BETA, several times faster than `pow`
        context.save_for_backward(x, base, scale)
        return x * scale

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        x, base, scale = context.saved_tensors
        direct: Tensor = grad * scale
        through_base = _patch_means((direct * x).div_(base), offset=0.0)
        return direct.addcmul_(x, through_base, value=-2 * BETA)


def _patch_means(x: Tensor, offset: float) -> Tensor:
    """Times α, plus the offset. A depthwise convolution is faster than pooling."""
    maps = x.shape[1]
    kernel, bias = x.new_full((maps, 1, 3, 3), ALPHA / 9), x.new_full((maps,), offset)
    return F.conv2d(x, kernel, bias, padding=1, groups=maps)
