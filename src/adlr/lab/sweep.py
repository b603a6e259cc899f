"""Runs that are made once. Only this process writes: workers send back what they reach."""

import pickle
import signal
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import cloudpickle
from distributed import Client, Future, KilledWorker

from adlr.lab import store, worker
from adlr.lab.errors import InputError
from adlr.lab.settings import Run
from adlr.lab.task import Task
from adlr.lab.train import open_checkpoint

QUEUED = 2  # turns per worker, so that none waits while its last one is written down


def unfinished(runs: Sequence[Run], out: Path) -> list[Run]:
    return [run for run in runs if not (store.run_folder(out, run.name) / store.RESULT).exists()]


class Sweep:
    def __init__(self, client: Client, task: Task) -> None:
        self.client = client
        # Copies, since a view would bring along all that it was cut from.
        own: Any = {name: (x.clone(), y.clone()) for name, (x, y) in task.splits().items()}
        # Not scattered: the scheduler keeps this, and can give it to a worker that comes later.
        self.task = self._submit(pickle.loads, cloudpickle.dumps(replace(task, **own)))

    def workers(self) -> int:
        return len(self.client.nthreads())

    def estimate(self, runs: Sequence[Run], out: Path) -> float:
        """Seconds for what is left of these runs, from a short trial of each optimizer."""
        trials = {run.method.label: run for run in runs}
        futures = [self._submit(worker.seconds_for, run, self.task) for run in trials.values()]
        seconds = dict(zip(trials, self.client.gather(futures), strict=True))
        total: float = sum(seconds[run.method.label] * _part_left(run, out) for run in runs)
        return total / max(1, min(self.workers(), len(runs)))

    def finish(
        self, runs: Sequence[Run], out: Path, seconds: float, show: Callable[[Run, int], None]
    ) -> None:
        """Gives out runs in turns of so many seconds, and stores a checkpoint after each turn."""
        waiting = deque(runs)
        active: dict[Future[worker.Stretch], Run] = {}
        with _inbox() as arriving:
            while waiting or active:
                room = QUEUED * max(1, self.workers()) - len(active)
                for _ in range(min(room, len(waiting))):
                    run = waiting.popleft()
                    checkpoint = store.read_checkpoint(store.run_folder(out, run.name))
                    future = self._submit(worker.take_turn, run, self.task, checkpoint, seconds)
                    active[future] = run
                    future.add_done_callback(arriving.put)
                if (future := arriving.get()) is None:
                    raise KeyboardInterrupt
                run = active.pop(future)
                step, outcome = _stretch(future, run)
                if isinstance(outcome, bytes):
                    store.write(store.run_folder(out, run.name) / store.CHECKPOINT, outcome)
                    waiting.appendleft(run)
                else:
                    store.write_result(store.run_folder(out, run.name), outcome)
                show(run, step)

    def _submit[Value](self, function: Callable[..., Value], *arguments: object) -> Future[Value]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            future: Future[Value] = self.client.submit(function, *arguments, pure=False)
        return future


def _part_left(run: Run, out: Path) -> float:
    checkpoint = store.read_checkpoint(store.run_folder(out, run.name))
    done: int = open_checkpoint(run, checkpoint)["step_count"] if checkpoint else 0
    return 1 - done / run.setup.steps


@contextmanager
def _inbox() -> Iterator[SimpleQueue[Any]]:
    """A queue that also takes Ctrl-C, as None.

    Python would raise it wherever it happens to be, and drop it if that is in a future's finalizer.
    """
    inbox: SimpleQueue[Any] = SimpleQueue()

    def post(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)  # a second one does not wait
        inbox.put(None)

    usual = signal.signal(signal.SIGINT, post)
    try:
        yield inbox
    finally:
        signal.signal(signal.SIGINT, usual)
    if not inbox.empty():
        raise KeyboardInterrupt


def _stretch(future: Future[worker.Stretch], run: Run) -> worker.Stretch:
    try:
        stretch: worker.Stretch = future.result()
    except KilledWorker as error:
        raise InputError(
            f"workers keep dying on {run.name}, perhaps for lack of memory: "
            "run the command again with fewer --workers"
        ) from error
    return stretch
