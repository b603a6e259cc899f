"""The trainer against a plain loop on the paper's network: `python -m benchmarks.speed.trainer`."""

import time

import torch
import torch.nn.functional as F
import typer
from torch import nn

from adlr.lab import sweep
from adlr.lab.settings import Method, Run
from adlr.lab.train import TEST_POINTS, train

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


def plain_loop(pictures, steps):
    """float32, torch's own layers and SGD. Gives seconds per step, and for one test."""
    model = plain_network()
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.01)
    x, test = (split.pixels - pictures.mean for split in (pictures.train, pictures.test))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, weight_decay=0.004)
    start = time.perf_counter()
    for rows in torch.randint(len(x), (steps, 100)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), pictures.train.labels[rows]).backward()
        optimizer.step()
    middle = time.perf_counter()
    with torch.no_grad():
        for pixels in test.split(100):
            model(pixels).argmax(1)
    return (middle - start) / steps, time.perf_counter() - middle


def main(data: str = "cifar10", steps: int = 2_000, plain_steps: int = 200):
    """The plain loop runs just before and just after each run of the trainer, and is scaled up."""
    setup, pictures = sweep.prepare(data, "paper", steps, 100, augment=False, float32=False)
    before = plain_loop(pictures, plain_steps)
    for method in (Method("adlr", "caffe", 1e-5), Method("adlr-muon")):
        result = train(Run(setup, method, seed=0), pictures)
        after = plain_loop(pictures, plain_steps)
        step, test = (sum(pair) / 2 for pair in zip(before, after, strict=True))
        before, seconds, accuracy = after, result["seconds"], result["test_accuracy"]
        plain = steps * step + TEST_POINTS * test
        print(f"{method.label}: {accuracy:.1%} in {seconds:.1f} s; the plain loop {plain:.1f} s")
        print(f"  steps per second, tests included: {plain / seconds:.2f}x")
        if accuracy >= PAPER_ACCURACY:
            print(f"  against {PAPER_STEPS:,} plain steps: {PAPER_STEPS * step / seconds:.0f}x")


if __name__ == "__main__":
    typer.run(main)
