"""Processes that train, one run after another. They touch no disk and no socket, so any may die."""

import gc
import os
import pickle
import signal
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from multiprocessing import get_context, parent_process
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Protocol

lazy import cloudpickle
lazy import psutil
lazy import torch
lazy from dask.system import CPU_COUNT
lazy from distributed.system import MEMORY_LIMIT

from adlr.lab.errors import InputError
from adlr.lab.settings import Run
lazy from adlr.lab.run import methods
lazy from adlr.lab.run.trainer import News, Trainer, device_named

PATIENCE = 0.5  # seconds; Windows cannot interrupt a longer wait
WORKER_BYTES = 2**30  # a process with torch loaded
MODEL_COPIES = 14  # weights, gradients and four of state, and a checkpoint of them on its way
DEATHS = 3  # in a row, with no checkpoint between them


class Workers(Protocol):
    def count(self) -> int: ...
    def start(self, run: Run, checkpoint: bytes | None) -> None: ...
    def receive(self) -> tuple[Run, News] | None: ...
    def close(self) -> None: ...


class Terms(NamedTuple):
    """What all runs of a study share."""

    job: bytes
    device: str | None
    checkpoint_seconds: float


def count_that_fits(terms: Terms, model_bytes: int) -> int:
    """One for each GPU, or else for each core, as far as the memory goes, also in a container."""
    device = device_named(terms.device)
    gpus = torch.accelerator.device_count() if device.index is None else 1
    free = min(psutil.virtual_memory().available, MEMORY_LIMIT - psutil.Process().memory_info().rss)
    fit: int = free // (WORKER_BYTES + 3 * len(terms.job) + MODEL_COPIES * model_bytes)
    return max(1, min(CPU_COUNT if device.type == "cpu" else gpus, fit))


class Processes:
    def __init__(self, count: int, terms: Terms) -> None:
        self.terms, self.deaths = terms, Counter[Run]()
        # By the pipe to each process.
        self.processes: dict[Any, tuple[Any, int]] = {}
        self.told: dict[Any, Terms] = {}
        self.orders: dict[Any, tuple[Run, bytes | None]] = {}
        for number in range(count):
            self._spawn(number)

    def count(self) -> int:
        return len(self.processes)

    def start(self, run: Run, checkpoint: bytes | None) -> None:
        pipe = next(pipe for pipe in self.processes if pipe not in self.orders)
        self.orders[pipe] = run, checkpoint
        with suppress(OSError):  # if it has died, `receive` finds that out
            pipe.send((None if self.told.get(pipe) is self.terms else self.terms, run, checkpoint))
        self.told[pipe] = self.terms

    def receive(self) -> tuple[Run, News] | None:
        pipe: Any
        for pipe in wait(list(self.orders), PATIENCE):
            run, checkpoint = self.orders.pop(pipe)  # it goes to the back, so that all are heard
            try:
                news = pipe.recv()
            except EOFError, OSError:
                self._replace(pipe, run, checkpoint)
                continue
            if isinstance(news, Exception):
                raise news
            if news.checkpoint:
                checkpoint, self.deaths[run] = news.checkpoint, 0
            if not news.result:
                self.orders[pipe] = run, checkpoint
            return run, news
        return None

    def close(self) -> None:
        for process, _ in self.processes.values():
            process.kill()
            process.join()

    def _spawn(self, number: int) -> None:
        context = get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, number))
        process.start()
        theirs.close()
        self.processes[ours] = process, number

    def _replace(self, pipe: Any, run: Run, checkpoint: bytes | None) -> None:
        self.deaths[run] += 1
        self._spawn(self.processes.pop(pipe)[1])
        if self.deaths[run] >= DEATHS:
            raise InputError(
                f"workers keep dying on {run.name}, perhaps for lack of memory: "
                "run the command again with fewer --workers"
            )
        self.start(run, checkpoint)


def _serve(pipe: Connection, number: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all, and the parent answers it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        for made in count():
            new, run, checkpoint = pipe.recv()
            try:
                if new:
                    job, device = pickle.loads(new.job), _settle(new.device, number)
                    seconds, new = new.checkpoint_seconds, None
                if methods.code(run.method) != run.method.code:
                    raise InputError(f"a worker has other code for {run.method.label}, or torch")
                for news in _train(Trainer.resumed(run, job, device, checkpoint), seconds):
                    pipe.send(news)
            except Exception as error:
                error.add_note(traceback.format_exc())
                pipe.send_bytes(cloudpickle.dumps(error))
            gc.collect()  # the run's copy of a user's globals is a cycle, and may hold their data
            if not made:
                gc.freeze()  # or each collection would walk all of torch


def _train(trainer: Trainer, seconds: float) -> Iterator[News]:
    yield from trainer.train(seconds)
    yield News(trainer.run.setup.steps, trainer.seconds, result=trainer.result())


def _settle(name: str | None, number: int) -> torch.device:
    torch.set_num_threads(1)  # so that the numbers do not depend on the number of workers
    torch.set_flush_denormal(True)
    if (device := device_named(name)).type != "cpu":
        index = number % torch.accelerator.device_count() if device.index is None else device.index
        torch.accelerator.set_device_index(index)
    return device


def _end_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os._exit(1)
