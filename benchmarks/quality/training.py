"""One run: a workload, an optimizer and a seed give a held-out score."""

import math
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import torch

HELD_OUT_BATCH = 100  # at real sizes, where all the logits at once would take gigabytes


class Method(NamedTuple):
    """An optimizer with whatever goes with it."""

    after_backward: list[Callable]  # called in order at every step
    finish: Callable = lambda: None  # puts averaged weights into the model
    averages: bool = False


class Length(NamedTuple):
    """What an optimizer is told of the run, and the steps that are then taken."""

    declared: int
    taken: int


class Score(NamedTuple):
    loss: float
    accuracy: float | None = None  # in percent


DIVERGED = Score(math.inf, 0.0)


def batches(columns, size, seed):
    order = torch.Generator().manual_seed(seed)
    count = len(columns[0])
    while True:
        for rows in torch.randperm(count, generator=order).unfold(0, size or count, size or count):
            yield [column[rows] for column in columns]


def device_for(workload):
    return "cuda" if workload.real_size and torch.cuda.is_available() else "cpu"


def autocast(workload):
    return torch.autocast(device_for(workload), torch.bfloat16, enabled=workload.real_size)


@torch.no_grad()
def held_out_score(workload, task):
    torch.manual_seed(0)  # the same noise and masks for every run
    size = HELD_OUT_BATCH if workload.real_size else len(task.held_out[0])
    device = device_for(workload)
    parts = zip(*(column.to(device).split(size) for column in task.held_out), strict=True)
    task.model.to(device)
    measure = task.score or (lambda *arguments: [task.loss(*arguments)])
    with autocast(workload):
        scores = torch.tensor([measure(task.model.eval(), *part) for part in parts])
    return Score(*scores.mean(0).tolist()) if scores.isfinite().all() else DIVERGED


def trainable(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def train(workload, build_method, seed, steps, loss_scale=1.0):
    torch.manual_seed(seed)
    task = workload.task()
    device, length = device_for(workload), Length(workload.declared or steps, steps)
    model = task.model.to(device).train()
    players = [
        (loss, trainable(part), build_method(part, trainable(part), length, workload.weight_decay))
        for part, loss in task.players or [(model, task.loss)]
    ]
    stream = task.stream(batches(task.train, workload.batch, seed), steps)
    for batch in islice(stream, steps):
        for loss_of, weights, method in players:
            with autocast(workload):
                loss = loss_of(model, *[column.to(device) for column in batch])
            if not math.isfinite(loss.item()):
                return DIVERGED
            (loss * loss_scale).backward()
            if workload.clip:
                torch.nn.utils.clip_grad_norm_(weights, workload.clip * loss_scale, foreach=True)
            for action in method.after_backward:
                action()
            model.zero_grad()
    for *_, method in players:
        method.finish()
    if method.averages and any("running_mean" in name for name, _ in model.named_buffers()):
        with torch.no_grad(), autocast(workload):  # batch norm must follow the averaged weights
            for batch in islice(stream, 50):
                task.loss(model, *batch)
    return held_out_score(workload, task)
