"""One run, from settings to result."""

import math
import platform
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import adlr
from adlr.hardware import has_fast_bfloat16
from adlr.lab import feed, methods
from adlr.lab.data.pictures import Pictures, Split
from adlr.lab.models import MODELS
from adlr.lab.settings import Run
from adlr.lab.store import FORMAT, Curve, Result

LOG_POINTS, TEST_POINTS = 100, 10
TEST_BATCH = 100


class Progress(NamedTuple):
    step: int
    loss: float
    accuracy: float | None
    lr: float


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def best_precision(pictures: Pictures) -> str:
    """On tiny pictures the casts cost more than bfloat16 saves."""
    pays = pictures.train.pixels[0].numel() >= 1024 and has_fast_bfloat16(best_device())
    return "bfloat16" if pays else "float32"


class Trainer:
    """A model and its optimizer, on the best device."""

    def __init__(self, run: Run, pictures: Pictures) -> None:
        self.device = best_device()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(run.seed)
            self.model = MODELS[run.setup.model](pictures)
        self.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = methods.build(run.method, self.model, run.setup.steps)
        self.bfloat16 = run.setup.precision == "bfloat16"
        named = self.model.named_parameters()
        self.penalised = [(weight, l2) for name, weight in named if (l2 := self.model.l2(name))]

    def logits(self, pixels: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            logits: Tensor = self.model(pixels)
        return logits.float()

    def step(self, batch: Split) -> Tensor:
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.logits(batch.pixels), batch.labels)
        loss.backward()
        for weight, l2 in self.penalised:
            assert weight.grad is not None
            weight.grad.add_(weight.detach(), alpha=l2)
        self.optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def accuracy(self, test: Split) -> float:
        """NaN if the model's outputs are not finite."""
        self.model.eval()
        logits = torch.cat([self.logits(pixels) for pixels in test.pixels.split(TEST_BATCH)])
        self.model.train()
        hits = int((logits.argmax(1) == test.labels).sum())
        return hits / len(test.labels) if logits.isfinite().all() else math.nan


def train(run: Run, pictures: Pictures, show: Callable[[Progress], None] | None = None) -> Result:
    """A run whose loss stops being finite ends there, with no accuracy."""
    start, setup = time.perf_counter(), run.setup
    trainer = Trainer(run, pictures)
    data, test = (
        Split(*(t.to(trainer.device) for t in s)) for s in (pictures.train, pictures.test)
    )
    stream = feed.batches(data, setup.batch_size, run.seed, setup.augment)
    curves = {name: Curve(steps=[], values=[]) for name in ("loss", "lr", "accuracy")}
    tests = _milestones(setup.steps, TEST_POINTS)
    done, accuracy = 0, None
    for step in _milestones(setup.steps, LOG_POINTS):
        # Read only here, so that a GPU is not kept waiting at every step.
        loss = torch.stack([trainer.step(next(stream)) for _ in range(step - done)]).mean().item()
        done = step
        points = {"loss": loss, "lr": methods.rate_of(run.method, trainer.optimizer)}
        if step in tests:
            accuracy = points["accuracy"] = trainer.accuracy(test)
        if not all(map(math.isfinite, points.values())):
            accuracy = None
            break
        for name, value in points.items():
            curves[name]["steps"].append(step)
            curves[name]["values"].append(value)
        if show:
            show(Progress(step, loss, accuracy, points["lr"]))
    return Result(
        format=FORMAT,
        settings=run.as_json(),
        seed=run.seed,
        versions={
            "adlr": adlr.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        device=trainer.device.type,
        seconds=round(time.perf_counter() - start, 3),
        steps_done=done,
        test_accuracy=accuracy,
        curves=curves,
    )


def _milestones(steps: int, count: int) -> list[int]:
    return sorted({-(-steps * index // count) for index in range(1, count + 1)})
