"""A small network for pictures of any size."""

from torch import Tensor, nn

from adlr.lab.tasks.models.classifier import Classifier

PIXEL_SCALE = 64.0


class SmallNetwork(Classifier):
    """Halves the picture and doubles the maps, up to 128, until 2 x 2 or less is left."""

    def __init__(self, mean: Tensor, classes: tuple[str, ...]) -> None:
        super().__init__(mean, classes)
        maps, height, width = mean.shape[1:]
        self.blocks = nn.Sequential()
        while max(height, width) > 2:
            inputs, maps = maps, min(128, 16 * 2 ** len(self.blocks))
            convolution = nn.Conv2d(inputs, maps, 3, padding=1)
            self.blocks.append(
                nn.Sequential(convolution, nn.MaxPool2d(2, ceil_mode=True), nn.ReLU())
            )
            height, width = -(-height // 2), -(-width // 2)
        self.head = nn.Linear(maps * height * width, len(classes))

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.centred(pixels) / PIXEL_SCALE).flatten(1))
        return logits
