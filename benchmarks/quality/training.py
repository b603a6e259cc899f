"""One run: a workload, an optimizer and a seed give a held-out loss."""

import math
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import torch


class Method(NamedTuple):
    """An optimizer with whatever goes with it."""

    after_backward: list[Callable]  # called in order at every step
    finish: Callable = lambda: None  # puts averaged weights into the model
    averages: bool = False


def batches(columns, size, seed):
    order = torch.Generator().manual_seed(seed)
    count = len(columns[0])
    while True:
        for rows in torch.randperm(count, generator=order).unfold(0, size or count, size or count):
            yield [column[rows] for column in columns]


@torch.no_grad()
def held_out_loss(task):
    torch.manual_seed(0)  # the same noise and masks for every run
    loss = task.loss(task.model.eval(), *task.held_out).item()
    return loss if math.isfinite(loss) else math.inf


def train(workload, build_method, seed, steps, loss_scale=1.0):
    torch.manual_seed(seed)
    task = workload.task()
    model = task.model.train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    method = build_method(model, weights, steps, workload.weight_decay)
    stream = batches(task.train, workload.batch, seed)
    for batch in islice(stream, steps):
        loss = task.loss(model, *batch)
        if not math.isfinite(loss.item()):
            return math.inf
        (loss * loss_scale).backward()
        if workload.clip:
            torch.nn.utils.clip_grad_norm_(weights, workload.clip * loss_scale, foreach=True)
        for action in method.after_backward:
            action()
        for weight in weights:
            weight.grad = None
    method.finish()
    if method.averages and any("running_mean" in name for name, _ in model.named_buffers()):
        with torch.no_grad():  # batch norm's statistics must follow the averaged weights
            for batch in islice(stream, 50):
                task.loss(model, *batch)
    return held_out_loss(task)
