"""The 1,797 handwritten 8 x 8 digits inside scikit-learn (Alpaydin and Kaynak, UCI)."""

import torch
from sklearn.datasets import load_digits

from adlr.lab.tasks.data.pictures import Labelled, Pictures


def read() -> Pictures:
    """Holds out every fifth picture, and stretches the 17 grey levels over a byte."""
    digits = load_digits()
    pixels = torch.from_numpy(digits.images * (255 / 16)).round().byte().unsqueeze(1)
    labels = torch.from_numpy(digits.target).long()
    held_out = torch.arange(len(labels)) % 5 == 0
    train, test = (Labelled(pixels[rows], labels[rows]) for rows in (~held_out, held_out))
    return Pictures("digits", tuple("0123456789"), train, test)
