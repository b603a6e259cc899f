"""The paper's network: Caffe's `cifar10_full`, as the authors configured it."""

from typing import Any

from torch import Tensor, nn

from adlr.lab.errors import InputError
from adlr.lab.tasks.models.classifier import Classifier
from adlr.lab.tasks.models.lrn import within_channel_lrn

L2 = 0.004
L2_MULTIPLIERS = {"head.weight": 250.0, "head.bias": 0.0}
DOUBLED_RATE = ("conv1.bias", "conv2.bias", "head.bias")


class PaperNetwork(Classifier):
    """`all_max_pools` follows the paper's prose; the authors' own files have two average pools."""

    def __init__(self, mean: Tensor, classes: tuple[str, ...], all_max_pools: bool = False) -> None:
        super().__init__(mean, classes)
        channels, height, width = mean.shape[1:]
        if min(height, width) < 16:
            raise InputError(
                f"the paper's network needs pictures of 16 x 16 or more, not {width} x {height}: "
                "use --data cifar10, or --model small"
            )
        self.conv1 = nn.Conv2d(channels, 32, 5, padding=2)
        self.conv2 = nn.Conv2d(32, 32, 5, padding=2)
        self.conv3 = nn.Conv2d(32, 64, 5, padding=2)
        self.head = nn.Linear(64 * (height // 8) * (width // 8), len(classes))
        self.first_pool = nn.MaxPool2d(3, 2, ceil_mode=True)
        self.pool = self.first_pool if all_max_pools else nn.AvgPool2d(3, 2, ceil_mode=True)
        for name, weight in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(weight)
            else:
                nn.init.normal_(weight, std=1e-4 if name == "conv1.weight" else 1e-2)

    def forward(self, pixels: Tensor) -> Tensor:
        x = within_channel_lrn(self.first_pool(self.conv1(self.centred(pixels))).relu_())
        x = within_channel_lrn(self.pool(self.conv2(x).relu_()))
        x = self.pool(self.conv3(x).relu_())
        # Flattened as it lies in memory, or the pool's backward pass would take a slow path.
        logits: Tensor = self.head(x.permute(0, 2, 3, 1).flatten(1))
        return logits

    def penalties(self) -> list[tuple[Tensor, float]]:
        named = self.named_parameters()
        return [(w, l2) for name, w in named if (l2 := L2 * L2_MULTIPLIERS.get(name, 1.0))]

    def groups(self, lr: float) -> list[dict[str, Any]]:
        weights = dict(self.named_parameters())
        doubled = [weights.pop(name) for name in DOUBLED_RATE]
        return [{"params": list(weights.values()), "lr": lr}, {"params": doubled, "lr": 2 * lr}]
