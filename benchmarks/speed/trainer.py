"""The trainer against a plain loop on the paper's network: `python -m benchmarks.speed.trainer`."""

import time
from statistics import fmean

import torch
import torch.nn.functional as F
import typer
from torch import nn

from adlr.lab.models.classifier import mean_picture
from adlr.lab.prepare import prepare
from adlr.lab.settings import Method, Request, Run
from adlr.lab.train import Trainer

PAPER_STEPS, PAPER_ACCURACY = 80_000, 0.784


class Lrn(nn.Module):
    def forward(self, x):
        return x / (1 + 5e-5 * F.avg_pool2d(x * x, 3, 1, 1)) ** 0.75


def plain_network():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 5, padding=2), nn.MaxPool2d(3, 2, ceil_mode=True), nn.ReLU(), Lrn()),
        *(nn.Conv2d(32, 32, 5, padding=2), nn.ReLU(), nn.AvgPool2d(3, 2, ceil_mode=True), Lrn()),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.AvgPool2d(3, 2, ceil_mode=True)),
        *(nn.Flatten(), nn.Linear(1024, 10)),
    )


class PlainLoop:
    """float32, torch's own layers and SGD, on data that is in memory already."""

    def __init__(self, task):
        self.model, self.labels = plain_network(), task.train.targets
        for weight in self.model.parameters():
            nn.init.normal_(weight, std=0.01)
        mean = mean_picture(task.train.inputs)
        self.train, self.test = (split.inputs - mean for split in (task.train, task.test))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3, 0.9, weight_decay=0.004)
        self.seconds_per_step(3)

    def seconds_per_step(self, steps):
        start = time.perf_counter()
        for rows in torch.randint(len(self.train), (steps, 100)):
            self.optimizer.zero_grad()
            F.cross_entropy(self.model(self.train[rows]), self.labels[rows]).backward()
            self.optimizer.step()
        return (time.perf_counter() - start) / steps

    @torch.no_grad()
    def seconds_for_test(self):
        start = time.perf_counter()
        for pixels in self.test.split(100):
            self.model(pixels).argmax(1)
        return time.perf_counter() - start


def main(data: str = "cifar10", steps: int = 2_000, plain_steps: int = 10, turn: float = 5):
    """The two take turns, so that both see the same machine. The plain loop's time is scaled up."""
    setup, task = prepare(Request(data, "paper", steps=steps))
    plain = PlainLoop(task)
    for method in (Method("adlr", "caffe", 1e-5), Method("adlr-muon")):
        trainer, times = Trainer(Run(setup, method, seed=0), task, torch.device("cpu")), []
        while not trainer.finished:
            trainer.advance(turn)
            times.append(plain.seconds_per_step(plain_steps))
        step, seconds, accuracy = fmean(times), trainer.seconds, trainer.result()["test_accuracy"]
        total = steps * step + setup.tests * plain.seconds_for_test()
        print(f"{method.label}: {accuracy:.1%} in {seconds:.1f} s; the plain loop {total:.1f} s")
        print(f"  steps per second, tests included: {total / seconds:.2f}x")
        if accuracy >= PAPER_ACCURACY:
            print(f"  against {PAPER_STEPS:,} plain steps: {PAPER_STEPS * step / seconds:.0f}x")


if __name__ == "__main__":
    typer.run(main)
