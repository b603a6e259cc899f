"""From a user's options to a job that is known to run, before any folder is touched."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from adlr.lab import randomness
from adlr.lab.errors import InputError
from adlr.lab.settings import BATCH_SIZE, Request, Setup
from adlr.lab.task import Task
from adlr.lab.tasks import data, identity, own
from adlr.lab.tasks.batches import Batches, leaves, tensors
from adlr.lab.tasks.job import Job, new_model
from adlr.lab.tasks.models import MODELS
from adlr.lab.tasks.models.classifier import mean_picture
from adlr.lab.tasks.objective import Objective, convention_of
from adlr.lab.tasks.splits import Columns, Rows, Split, Stream, split_of
from adlr.tensors.hardware import has_fast_bfloat16

LEAST_FOR_BFLOAT16 = 1024  # values in a picture; below it the casts cost more than they save
NAMED = 10  # classes


class Prepared(NamedTuple):
    setup: Setup
    job: Job
    model: nn.Module  # to try optimizers on
    description: str = ""  # so that a folder that was misread is noticed at once


def prepare(request: Request, device: torch.device) -> Prepared:
    if request.task:
        for option in ("data", "model", "size", "augment"):
            if getattr(request, option) != getattr(Request, option):
                raise InputError(f"--task brings its own model and data: leave out --{option}")
        task, context = own.load(request.task)
        return prepare_task(replace(request, data=Path(request.task).name), task, context)
    if request.model not in MODELS:
        raise InputError(f"the model must be one of {', '.join(MODELS)}, not {request.model!r}")
    name, classes, train, test = data.load(request.data, request.size)
    count, *shape = train.inputs.shape
    if request.precision == "auto" and train.inputs[0].numel() >= LEAST_FOR_BFLOAT16:
        request = replace(request, precision="bfloat16" if has_fast_bfloat16(device) else "float32")
    splits = _with_validation(Columns(train, request.augment), Columns(test), request.validation)
    mean = mean_picture(cast(Columns, splits["train"]).data[0])
    task = Task(partial(MODELS[request.model], mean, classes), None, None)
    shown = ", ".join(classes[:NAMED]) + ", ..." * (len(classes) > NAMED)
    return _checked(replace(request, data=name), task, splits, [*classes])._replace(
        description=f"{name}: {count:,} training and {len(test.targets):,} test pictures of "
        f"{shape[2]} x {shape[1]}, in {len(classes)} classes ({shown})"
    )


def prepare_task(request: Request, task: Task, context: list[str]) -> Prepared:
    """`context` identifies the task's code and its starting weights."""
    size = request.batch_size or _size_of_loader(task.train) or BATCH_SIZE
    train, test = (split_of(n, getattr(task, n), task.collate, size) for n in ("train", "test"))
    splits = _with_validation(train, test, request.validation if task.validation is None else 0)
    if task.validation is not None:
        same = task.validation is task.test
        splits["validation"] = (
            test if same else split_of("validation", task.validation, task.collate, size)
        )
    return _checked(replace(request, model="own", batch_size=size), task, splits, context)


def _size_of_loader(data: Any) -> int | None:
    batches = getattr(data, "batch_sampler", None)
    return None if batches is None else data.batch_size or len(next(iter(batches)))


def _with_validation(train: Split, test: Split, fraction: float) -> dict[str, Split]:
    if not fraction:
        return {"train": train, "test": test}
    rest, held = train.hold_out(fraction)
    return {"train": rest, "test": test, "validation": held}


def _checked(
    request: Request, task: Task, splits: dict[str, Split], context: list[str]
) -> Prepared:
    """Tries a copy of the task on a batch, for slips that would pass for a run's fault."""
    if (task.loss and task.batch_loss) or (task.maximize and task.minimize):
        raise InputError("a Task takes loss or batch_loss, and maximize or minimize, not both")
    job = Job.of(task, splits)
    task, splits = job.open()
    samples = {name: identity.sample(split) for name, split in splits.items()}
    randomness.seed(0)
    size, train = request.batch_size or BATCH_SIZE, splits["train"]
    train = replace(train, workers=0) if isinstance(train, Rows) else train
    model, batch = new_model(task).eval(), next(train.for_training(size, 0, 0))
    doubles = [part.dtype == torch.float64 for part in (*tensors(batch)[:1], *model.parameters())]
    if doubles[0] and not any(doubles[1:]) and not task.batch_loss:
        raise InputError("the inputs are float64 and the model is not: convert them with .float()")
    job = replace(job, convention=convention_of(task, model, batch))
    objective = Objective(task, job.convention, randomness.CPU)
    try:
        scores = objective.score(model, [batch])
    except ArithmeticError, ValueError:  # a metric may need all the classes
        scores = objective.score(model, Batches(partial(splits["test"].in_order, size)))
    metric = task.maximize or task.minimize or ("accuracy" if "accuracy" in scores else "loss")
    if metric not in scores:
        raise InputError(f"the task gives no {metric} to decide by: return it from metrics")
    for name, split in splits.items():
        if isinstance(split, Columns) and not task.metrics:
            _require_finite(name, split, objective, model)
    counts = {n: -1 if isinstance(split, Stream) else len(split) for n, split in splits.items()}
    if not all(isinstance(split, Columns) for split in splits.values()):
        texts = [x for some in samples.values() for x in leaves(some) if isinstance(x, str)]
        context = [*context, str(counts), *texts]
    content = [samples[name] for name in ("train", "test", "validation") if name in samples]
    setup = Setup(
        **{key: getattr(request, key) for key in Request.SHARED},
        fingerprint=identity.fingerprint(tensors(content), context),
        batch_size=size,
        precision=request.precision.replace("auto", "float32"),
        metric=metric,
        maximize=bool(task.maximize),
        validation=counts.get("validation", 0),
        overlap=identity.overlap(samples["train"], samples["test"]),
    )
    return Prepared(setup, job, model)


def _require_finite(name: str, split: Columns, objective: Objective, model: nn.Module) -> None:
    floats = [part for part in tensors(split.data) if part.is_floating_point()]
    for part in floats:
        if len(rows := (~part.isfinite().reshape(len(part), -1).all(1)).nonzero()[:2, 0]):
            loss = objective.score(model, [split.take(rows)])["loss"]
            if not torch.tensor(loss).isfinite():  # unless the task masks them
                raise InputError(f"row {int(rows[0])} of {name} holds NaN or infinity")
