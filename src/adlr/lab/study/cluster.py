"""A Dask cluster that the user has started. Each of its workers tends a process that trains.

Dask's own threads draw from Python's `random`, so no run shares a process with them.
"""

import multiprocessing
import pickle
import time
import warnings

from distributed import Client, Future, KilledWorker, Queue, Variable, get_worker

from adlr.lab.errors import InputError
from adlr.lab.run.trainer import News
from adlr.lab.settings import Run
from adlr.lab.study.workers import Processes, Terms

POLL_SECONDS = 0.02
_idle: list[Processes] = []  # on a worker


class Cluster:
    def __init__(self, address: str, terms: Terms) -> None:
        try:
            self.client = Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"found no Dask scheduler at {address}: {error}") from error
        self.news = Queue(client=self.client)
        # The scheduler keeps each run's last checkpoint, for the worker that takes over.
        self.runs: dict[Run, tuple[Future[None], Variable]] = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            # Not scattered: the scheduler keeps this, and can give it to a worker that comes later.
            self.terms = self.client.submit(pickle.loads, pickle.dumps(terms), pure=False)

    def count(self) -> int:
        return sum(self.client.nthreads().values())

    def start(self, run: Run, checkpoint: bytes | None) -> None:
        (latest := Variable(client=self.client)).set(checkpoint or b"")
        future = self.client.submit(_tend, run, self.terms, latest, self.news, pure=False)
        self.runs[run] = future, latest

    def receive(self) -> tuple[Run, News] | None:
        for run, (future, _) in self.runs.items():
            if future.status == "error":
                if isinstance(future.exception(), KilledWorker):
                    raise InputError(f"workers keep dying on {run.name}: is their memory full?")
                future.result()
        if not self.news.qsize():  # a wait that times out would be logged as the scheduler's error
            time.sleep(POLL_SECONDS)
            return None
        run, news = pickle.loads(self.news.get())
        if news.result and run in self.runs:
            self.runs.pop(run)[1].delete()
        return run, news

    def close(self) -> None:
        for _, latest in self.runs.values():
            latest.delete()
        self.news.close()
        self.client.close()


def _tend(run: Run, terms: Terms, latest: Variable, inbox: Queue) -> None:
    multiprocessing.current_process().daemon = False  # or else it may have no child
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    process: Processes = _idle.pop() if _idle else Processes(1, terms)
    process.terms = terms
    try:
        process.start(run, latest.get() or None)
        while process.orders and task.state != "cancelled":  # as when the command was stopped
            if message := process.receive():
                if message[1].checkpoint:
                    latest.set(message[1].checkpoint)
                inbox.put(pickle.dumps(message))
    finally:
        if process.orders:
            process.close()
        else:
            _idle.append(process)
