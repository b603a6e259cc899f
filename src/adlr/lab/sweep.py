"""Runs that are made once: what a folder already holds is read, not trained again."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from adlr.lab import data, methods, store
from adlr.lab.data.pictures import Pictures
from adlr.lab.errors import InputError
from adlr.lab.models import MODELS
from adlr.lab.settings import Method, Run, Setup
from adlr.lab.train import Progress, best_precision, train


def prepare(
    source: str, model: str, steps: int, batch_size: int, augment: bool, float32: bool
) -> tuple[Setup, Pictures]:
    """Loads the data and checks that the model fits it, before any folder is touched."""
    if model not in MODELS:
        raise InputError(f"the model must be one of {', '.join(MODELS)}, not {model!r}")
    pictures = data.load(source)
    MODELS[model](pictures)
    precision = "float32" if float32 else best_precision(pictures)
    setup = Setup(pictures.name, pictures.fingerprint, model, steps, batch_size, augment, precision)
    return setup, pictures


def grid(optimizers: Iterable[str], rates: Sequence[float]) -> list[Method]:
    """Each `optimizer` or `optimizer:rule` at each rate, or once if it needs none."""
    cells: list[Method] = []
    for optimizer, _, rule in (name.partition(":") for name in optimizers):
        for rate in rates:
            if (method := methods.choose(optimizer, rule or None, rate, {})) not in cells:
                cells.append(method)
    return cells


def finish(
    run: Run, pictures: Pictures, folder: Path, show: Callable[[Progress], None]
) -> store.Result:
    if (result := store.read_result(folder)) is None:
        result = train(run, pictures, show)
        store.write_json(folder / store.RESULT, result)
    return result
