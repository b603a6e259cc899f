"""From a user's options to a task that is known to run, before any folder is touched."""

from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from adlr.lab import data, display, own_task
from adlr.lab.errors import InputError
from adlr.lab.models import MODELS
from adlr.lab.models.classifier import mean_picture
from adlr.lab.settings import Request, Setup
from adlr.lab.task import Split, Task, fingerprint, hold_out
from adlr.lab.train import best_device
from adlr.tensors.hardware import has_fast_bfloat16

LEAST_FOR_BFLOAT16 = 1024  # values in a picture; below it the casts cost more than they save


def prepare(request: Request) -> tuple[Setup, Task]:
    precision = "float32"
    if request.task:
        task, context = _own_task(request)
        name, model = Path(request.task).name, "own"
    else:
        name, task, context = _picture_task(request)
        model, large = request.model, task.train[0][0].numel() >= LEAST_FOR_BFLOAT16
        if large and has_fast_bfloat16(best_device()):
            precision = "bfloat16"
    setup = Setup(
        data=name,
        fingerprint=fingerprint(chain(*task.splits().values()), context),
        model=model,
        steps=request.steps,
        batch_size=request.batch_size,
        augment=request.augment,
        precision=precision if request.precision == "auto" else request.precision,
        metric=_metric(task),
        tests=request.tests,
        validation=len(task.validation[1]) if task.validation else 0,
        anneal=request.anneal,
    )
    return setup, task


def _own_task(request: Request) -> tuple[Task, list[str]]:
    for option in ("data", "model", "size", "augment"):
        if getattr(request, option) != getattr(Request, option):
            raise InputError(f"--task brings its own model and data: leave out --{option}")
    task, identity = own_task.load(str(request.task))
    if task.validation is None:
        train, validation = hold_out(Split(*task.train), request.validation)
        task = replace(task, train=train, validation=validation)
    return task, identity


def _picture_task(request: Request) -> tuple[str, Task, list[str]]:
    if request.model not in MODELS:
        raise InputError(f"the model must be one of {', '.join(MODELS)}, not {request.model!r}")
    pictures = data.load(request.data, request.size)
    display.print_data(pictures)
    train, validation = hold_out(pictures.train, request.validation)
    model = partial(MODELS[request.model], mean_picture(train.inputs), pictures.classes)
    task = Task(model, train, pictures.test, validation=validation)
    return pictures.name, task, list(pictures.classes)


@torch.no_grad()
def _metric(task: Task) -> str:
    """Accuracy if the targets are class numbers and the outputs are scores for them."""
    inputs, targets = (part[:2].clone() for part in task.train)
    outputs = task.new_model().eval()(inputs)
    task.loss(outputs, targets)
    scores = isinstance(outputs, torch.Tensor) and outputs.ndim > 1 and outputs.shape[1] > 1
    classifies = (
        scores and targets.dtype == torch.int64 and outputs.select(1, 0).shape == targets.shape
    )
    return "accuracy" if classifies else "loss"
