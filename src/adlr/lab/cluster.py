"""Dask workers: local processes, or a cluster that the user has started."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import dask
import psutil
import torch
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from adlr.lab import garbage
from adlr.lab.errors import InputError
from adlr.lab.task import Task

WORKER_BYTES = 2**30  # a process with torch loaded, before its data
LOCAL_SETTINGS: dict[str, object] = {
    # Dask's default hands freed memory straight back, and every step would fault it in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Dask's watching of itself would take a few per cent of each core.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
}


def default_workers(task: Task) -> int:
    """One for each GPU, or else for each core, as far as the memory goes."""
    data = sum(part.nbytes for split in task.splits().values() for part in split)
    fit: int = psutil.virtual_memory().available // (WORKER_BYTES + 3 * data)
    return max(1, min(torch.accelerator.device_count() or CPU_COUNT, fit))


@contextmanager
def connect(scheduler: str | None, workers: int) -> Iterator[Client]:
    if scheduler:
        try:
            client = Client(scheduler, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"found no Dask scheduler at {scheduler}: {error}") from error
        with client:
            yield client
        return
    with (
        dask.config.set(LOCAL_SETTINGS),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            security=True,  # keys for this run alone, or any user of the machine could send code
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.run(garbage.search_seldom)
        # Ctrl-C reaches every process of a terminal, and this one alone should answer it.
        client.run(_ignore_ctrl_c)
        yield client


def _ignore_ctrl_c() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
