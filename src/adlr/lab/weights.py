"""Trained weights as safetensors, and predictions from them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import nn

from adlr.lab.errors import InputError
from adlr.lab.results import FORMAT, require_format
from adlr.lab.study.store import WEIGHTS
from adlr.lab.tasks.data import decoding
from adlr.lab.tasks.identity import fingerprint
from adlr.lab.tasks.models import MODELS
from adlr.lab.tasks.models.classifier import Classifier

BATCH = 100


class Prediction(NamedTuple):
    label: str
    probability: float


def serialise(model: nn.Module, name: str) -> bytes:
    about = {"adlr_format": str(FORMAT), "model": name}
    if isinstance(model, Classifier):
        about |= {
            "classes": json.dumps(model.classes),
            "shape": json.dumps(model.mean.shape[1:]),
            "preprocessing": decoding.PREPROCESSING,
        }
    # Copies, since safetensors takes neither tied weights nor channels_last.
    tensors = {key: value.cpu().contiguous().clone() for key, value in model.state_dict().items()}
    return safetensors.torch.save(tensors, about | {"checksum": _checksum(tensors, about)})


def _checksum(tensors: dict[str, torch.Tensor], about: dict[str, str]) -> str:
    return fingerprint([tensors[name] for name in sorted(tensors)], [about.get("classes", "")])


def load(run: str | Path) -> Classifier:
    """The model that `adlr train` saved, from its folder or from the file itself."""
    path = Path(run, WEIGHTS) if Path(run).is_dir() else Path(run)
    if not path.exists():
        raise InputError(f"{path} does not exist: only a run that ends without diverging has one")
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = file.metadata() or {}
        require_format(path, int(about["adlr_format"]))
        if about["model"] not in MODELS:
            raise InputError(f"{path} is from a task of your own: load it into that task's model")
        tensors = safetensors.torch.load_file(path)
        if about.get("checksum") not in (None, _checksum(tensors, about)):  # format 1 has none
            raise InputError(f"{path} is damaged: it fails its checksum")
        with torch.random.fork_rng(devices=[]):
            model = MODELS[about["model"]](tensors["mean"], tuple(json.loads(about["classes"])))
        model.load_state_dict(tensors)
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or was not saved by adlr train") from error
    return model.eval()


@torch.no_grad()
def predict(model: Classifier, pictures: Sequence[str | Path]) -> list[Prediction]:
    """The likeliest class of each picture file, which is read as in training."""
    paths = [Path(picture) for picture in pictures]
    predictions: list[Prediction] = []
    for first in range(0, len(paths), BATCH):
        pixels = decoding.pixels(paths[first : first + BATCH], model.mean.shape[1:])
        best = model(pixels.to(model.mean.device)).softmax(1).max(1)
        labels = [model.classes[index] for index in best.indices.tolist()]
        predictions += map(Prediction, labels, best.values.tolist(), strict=True)
    return predictions
