"""Classifiers of raw pixels. A new one is a file and a line in `MODELS`."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from adlr.lab.tasks.models.classifier import Classifier
from adlr.lab.tasks.models.paper import PaperNetwork
from adlr.lab.tasks.models.small import SmallNetwork

MODELS: dict[str, Callable[[Tensor, tuple[str, ...]], Classifier]] = {
    "small": SmallNetwork,
    "paper": PaperNetwork,
    "paper-max-pool": partial(PaperNetwork, all_max_pools=True),
}
