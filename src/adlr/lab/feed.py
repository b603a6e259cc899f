"""Batches straight from resident uint8 data, with no DataLoader."""

from collections.abc import Iterator

import torch
from torch import Tensor

from adlr.lab.data.pictures import Split


def batches(split: Split, size: int, seed: int, augment: bool) -> Iterator[Split]:
    """Reshuffles at every epoch, from a random stream of its own, and drops a ragged tail."""
    random = torch.Generator().manual_seed(seed)
    count = len(split.labels)
    size = min(size, count)
    while True:
        order = torch.randperm(count, generator=random).to(split.labels.device)
        for rows in order.unfold(0, size, size):
            pixels = split.pixels.index_select(0, rows)
            yield Split(shift_and_mirror(pixels, random) if augment else pixels, split.labels[rows])


def shift_and_mirror(pixels: Tensor, random: torch.Generator) -> Tensor:
    """Moves each picture by up to a sixteenth of its side, repeating the edge, and mirrors half."""
    count, channels, height, width = pixels.shape

    def shifted(side: int) -> Tensor:
        most = max(1, side // 16)
        shifts = torch.randint(-most, most + 1, (count, 1), generator=random)
        return (torch.arange(side) + shifts).clamp(0, side - 1)

    rows, columns = shifted(height), shifted(width)
    columns = torch.where(torch.rand(count, 1, generator=random) < 0.5, columns.flip(1), columns)
    places = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1).to(pixels.device)
    return pixels.flatten(2).gather(2, places.expand(-1, channels, -1)).view_as(pixels)
