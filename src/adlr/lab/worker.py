"""What runs on a Dask worker. It keeps nothing and touches no disk, so any worker may die."""

import threading
import time
from dataclasses import replace
from typing import NamedTuple

import torch
from distributed import get_worker

from adlr.lab import garbage
from adlr.lab.settings import Run
from adlr.lab.store import Result
from adlr.lab.task import Split, Task
from adlr.lab.train import Trainer, best_device

SAMPLE_SECONDS, SAMPLE_BATCHES = 0.5, 10
_ONE_AT_A_TIME = threading.Lock()  # runs share torch's random stream


class Stretch(NamedTuple):
    """Where a run stands after a worker's turn: it has a checkpoint or its result."""

    step: int
    outcome: bytes | Result


def take_turn(run: Run, task: Task, checkpoint: bytes | None, seconds: float) -> Stretch:
    with _ONE_AT_A_TIME:
        stretch = _advance(Trainer(run, task, _device()), checkpoint, seconds)
        garbage.collect()  # the turn's copy of a user's globals is a cycle, and may hold their data
        return stretch


def _advance(trainer: Trainer, checkpoint: bytes | None, seconds: float) -> Stretch:
    if checkpoint:
        trainer.restore(checkpoint)
    trainer.advance(seconds)
    if trainer.finished:
        return Stretch(trainer.run.setup.steps, trainer.result())
    return Stretch(trainer.step_count, trainer.checkpoint())


def seconds_for(run: Run, task: Task) -> float:
    """How long a whole run would take here, from a few steps and a part of one test."""
    with _ONE_AT_A_TIME:
        endless = replace(run, setup=replace(run.setup, steps=10**9))
        trainer = Trainer(endless, task, _device())
        trainer.advance(0)
        first = trainer.seconds
        trainer.advance(SAMPLE_SECONDS)
        step = (trainer.seconds - first) / (trainer.step_count - 1)
        test = trainer.splits["test"]
        part = Split(*(column[: SAMPLE_BATCHES * run.setup.batch_size] for column in test))
        start = time.perf_counter()
        trainer.score(part)
        scoring = (time.perf_counter() - start) * len(test.targets) / len(part.targets)
    return run.setup.steps * step + min(run.setup.tests, run.setup.steps) * scoring


def _device() -> torch.device:
    torch.set_num_threads(1)  # so that the numbers do not depend on the number of workers
    device, name = best_device(), get_worker().name
    if device.type == "cpu" or not isinstance(name, int):  # local workers are named 0, 1, ...
        return device
    return torch.device(device.type, name % torch.accelerator.device_count())
