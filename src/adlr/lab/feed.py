"""Batches straight from resident data, with no DataLoader."""

import torch
from torch import Tensor

from adlr.lab.task import Split


class Feed:
    """Reshuffles at every epoch, from a random stream of its own, and drops a ragged tail."""

    def __init__(self, split: Split, size: int, seed: int, augment: bool) -> None:
        self.split, self.size, self.augment = split, min(size, len(split.targets)), augment
        self.random = torch.Generator().manual_seed(seed)
        self.waiting = torch.empty(0)  # the epoch's remaining batches, as row numbers

    def __next__(self) -> Split:
        inputs, targets = self.split
        if not len(self.waiting):
            order = torch.randperm(len(targets), generator=self.random)
            self.waiting = order.to(targets.device).unfold(0, self.size, self.size)
        rows, self.waiting = self.waiting[0], self.waiting[1:]
        inputs = inputs.index_select(0, rows)
        if self.augment:
            inputs = shift_and_mirror(inputs, self.random)
        return Split(inputs, targets[rows])

    def state_dict(self) -> dict[str, Tensor]:
        return {"random": self.random.get_state(), "waiting": self.waiting.int()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.random.set_state(state["random"])
        self.waiting = state["waiting"].to(self.split.targets.device, torch.int64)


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
