"""A labelled picture set, whole in memory."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Split(NamedTuple):
    pixels: Tensor  # uint8: pictures x channels x height x width
    labels: Tensor  # int64


@dataclass(frozen=True)
class Pictures:
    name: str
    classes: tuple[str, ...]
    train: Split
    test: Split

    @cached_property
    def fingerprint(self) -> str:
        """Names the content, so that results follow the data wherever its files lie."""
        digest = hashlib.sha256()
        for tensor in (*self.train, *self.test):
            digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()[:16]

    @cached_property
    def mean(self) -> Tensor:
        """The mean training picture, as a batch of one."""
        # In parts, so that the pixels never stand in memory as floats all at once.
        parts = [part.float().sum(0) for part in self.train.pixels.split(256)]
        return torch.stack(parts).sum(0, keepdim=True) / len(self.train.labels)
