"""The lab's trainer against a plain loop: `python -m benchmarks.speed.trainer`.

The two take turns of a second, so that both see the same machine.
"""

import time
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
import typer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from adlr.lab.randomness import CPU
from adlr.lab.run.trainer import Trainer
from adlr.lab.settings import Method, Request, Run
from adlr.lab.task import Task
from adlr.lab.tasks.prepare import prepare, prepare_task
from benchmarks.quality.networks import mlp

PAPER_STEPS, PAPER_ACCURACY = 80_000, 0.784
OWN_MODELS = {"50K": ((256, 128, 128, 10), 20_000), "22M": ((256, *[2_048] * 6, 10), 400)}


class Lrn(nn.Module):
    def forward(self, x):
        return x / (1 + 5e-5 * F.avg_pool2d(x * x, 3, 1, 1)) ** 0.75


def plain_network():
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 5, padding=2), nn.MaxPool2d(3, 2, ceil_mode=True), nn.ReLU(), Lrn()),
        *(nn.Conv2d(32, 32, 5, padding=2), nn.ReLU(), nn.AvgPool2d(3, 2, ceil_mode=True), Lrn()),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.AvgPool2d(3, 2, ceil_mode=True)),
        *(nn.Flatten(), nn.Linear(1024, 10)),
    )
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.01)
    return model


def race(trainer, model, optimizer, batches, schedule=None):
    """Seconds for a step: the trainer's, with its scoring and checkpoints, and a plain loop's."""
    ours, plain, steps = 0.0, 0.0, 0
    began, done = time.perf_counter(), 0
    for news in trainer.train(checkpoint_seconds=30):
        ours += (start := time.perf_counter()) - began
        for inputs, targets in islice(batches, min(news.step - done, 1_000)):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            schedule and schedule.step()
            steps += 1
            if time.perf_counter() - start > 1:
                break
        began, done = time.perf_counter(), news.step
        plain += began - start
    return (ours + time.perf_counter() - began) / trainer.step_count, plain / steps


def drawn(inputs, targets):
    while True:
        for rows in torch.randperm(len(inputs)).split(100):
            yield inputs[rows], targets[rows]


def main(data: str = "cifar10", steps: int = 2_000, paper: bool = True, own: bool = True):
    torch.set_flush_denormal(True)
    for method in (Method("adlr", "caffe", 1e-5), Method("adlr-muon")) * paper:
        setup, job, *_ = prepare(Request(data, "paper", steps=steps), CPU)
        trainer, model = Trainer(Run(setup, method, 0), job, CPU), plain_network()
        inputs, targets = job.columns["train"].data
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, weight_decay=0.004)
        ours, plain = race(trainer, model, optimizer, drawn(inputs - trainer.model.mean, targets))
        start = time.perf_counter()
        with torch.no_grad():
            for pixels in (job.columns["test"].data[0] - trainer.model.mean).split(100):
                model(pixels)
        tests = setup.tests * (time.perf_counter() - start) / steps
        accuracy = trainer.result()["test_accuracy"]
        print(
            f"{method.label}: {accuracy:.1%} in {steps * ours:.0f} s, {(plain + tests) / ours:.2f}x"
        )
        if accuracy >= PAPER_ACCURACY:
            print(
                f"  against {PAPER_STEPS:,} plain steps: {PAPER_STEPS * plain / steps / ours:.0f}x"
            )
    rows = torch.randn(10_000, 256), torch.randint(10, (10_000,))
    loader = DataLoader(TensorDataset(*rows), 100, shuffle=True)
    for name, (widths, length) in OWN_MODELS.items() if own else []:
        for form, train in {"tensors": rows, "a DataLoader": loader}.items():
            task = Task(partial(mlp, *widths), train, (rows[0][:100], rows[1][:100]))
            setup, job, *_ = prepare_task(Request(steps=length, anneal=True), task, [])
            trainer = Trainer(Run(setup, Method("adamw", lr=1e-4), 0), job, CPU)
            optimizer = torch.optim.AdamW((model := task.model()).parameters(), 1e-4, fused=True)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, length)
            batches = drawn(*rows) if train is rows else (b for _ in range(length) for b in loader)
            ours, plain = race(trainer, model, optimizer, batches, schedule)
            print(
                f"{name} weights, {form}: {1e3 * ours:.2f} ms, {ours / plain:.2f} of a plain loop's"
            )


if __name__ == "__main__":
    typer.run(main)
