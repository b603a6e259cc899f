"""Moves each picture by up to a sixteenth of its side, repeating the edge, and mirrors half."""

import torch
from torch import Tensor


def draw(count: int, height: int, width: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """The rows and the columns to take of each picture."""

    def shifted(side: int) -> Tensor:
        most = max(1, side // 16)
        shifts = torch.randint(-most, most + 1, (count, 1), generator=random)
        return (torch.arange(side) + shifts).clamp(0, side - 1)

    rows, columns = shifted(height), shifted(width)
    return rows, torch.where(torch.rand(count, 1, generator=random) < 0.5, columns.flip(1), columns)


def apply(pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    count, channels, _, width = pixels.shape
    places = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1).to(pixels.device)
    return pixels.flatten(2).gather(2, places.expand(-1, channels, -1)).view_as(pixels)
