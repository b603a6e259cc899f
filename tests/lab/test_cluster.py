"""Real processes on 127.0.0.1, some of them killed."""

import json
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import DEVNULL
from types import SimpleNamespace

import psutil
import pytest
from commandline import adlr, numbers, started, wait_for
from distributed import Client, LocalCluster

from adlr.lab.study import store, workers

TASK = """
import torch
from adlr.lab.task import Task
from my_layers import Network

def regression():
    x = torch.randn(300, 5)
    y = x.sin().sum(1, keepdim=True)
    return Task(Network, (x[:200], y[:200]), (x[200:], y[200:]), torch.nn.MSELoss())
"""
LAYERS = """
from torch import nn

class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 9), nn.BatchNorm1d(9), nn.Dropout(0.1), nn.Linear(9, 1))
"""
STUDY = (
    "compare --task task.py:regression --steps 60 --seeds 2 "
    "--optimizer adlr-adamw --optimizer sgd,lr=[1e-2,1e-1]"
)
DASK = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
DASK += " --scheduler-file scheduler.json"
WHOLE = {}  # the numbers of that study when nothing disturbs it


def has_checkpoint():
    return any(Path("cut").glob("runs/*/checkpoint.pt"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    far = tmp_path_factory.mktemp("far")
    with (
        started("dask", f"scheduler --port 0 {DASK}", far, DEVNULL) as scheduler,
        started("dask", f"worker --nthreads 1 {DASK}", far, DEVNULL),
    ):
        file = far / "scheduler.json"
        wait_for(lambda: file.exists() and file.read_text().endswith("}"), scheduler)
        yield far, json.loads(file.read_text())["address"]


@pytest.fixture
def expected():
    Path("task.py").write_text(TASK)
    Path("my_layers.py").write_text(LAYERS)
    if not WHOLE:
        adlr(f"{STUDY} --out whole")
        WHOLE.update(numbers("whole"))
    yield WHOLE
    sys.modules.pop("my_layers", None)


@pytest.mark.parametrize("stop", ["Ctrl-C", "kill -9"])
def test_local_workers_have_no_port_and_a_stopped_study_goes_on(expected, stop):
    flags = f"--checkpoint-every 0.02 --workers {1 + (stop == 'Ctrl-C')}"
    with started("adlr", f"{STUDY} --out cut {flags}") as study:
        wait_for(has_checkpoint, study)
        family = [psutil.Process(study.pid), *psutil.Process(study.pid).children(recursive=True)]
        sockets = [socket for process in family for socket in process.net_connections()]
        assert sockets == []
        assert "another adlr command" in adlr(f"{STUDY} --out cut", status=2)
        if stop == "Ctrl-C":
            os.killpg(study.pid, signal.SIGINT)
        else:
            study.kill()
        output = study.communicate(timeout=60)[0]  # returns once no worker holds the pipe
    if stop == "Ctrl-C":
        assert (study.returncode, "Traceback" in output) == (130, False), output
    assert numbers("cut") != expected
    assert "starts again" not in output + adlr(f"{STUDY} --out cut")
    assert numbers("cut") == expected


def test_a_worker_that_is_killed_is_replaced(expected, monkeypatch):
    def receive(self):
        if has_checkpoint() and self.orders and not killed:
            killed.append(self.processes[next(iter(self.orders))][0])
            killed[0].kill()
        return plain(self)

    plain, killed = workers.Processes.receive, []
    monkeypatch.setattr(workers.Processes, "receive", receive)
    output = adlr(f"{STUDY} --out cut --checkpoint-every 0.02 --workers 1")
    assert [worker.exitcode for worker in killed] == [-signal.SIGKILL]
    assert "starts again" not in output
    assert numbers("cut") == expected


@pytest.mark.parametrize("seeds", [1, 9])
def test_ctrl_c_inside_a_finalizer_is_not_lost(monkeypatch, seeds):
    class Finalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def write_result(*arguments):
        monkeypatch.setattr(store, "write_result", write)
        write(*arguments)
        Finalizer()

    write, handler = store.write_result, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(store, "write_result", write_result)
    flags = f"--optimizer adlr --steps 2 --seeds {seeds} --out cut"
    assert "Stopped" in adlr(f"compare {flags}", status=130)
    assert len(numbers("cut")) == 1
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_cluster_that_shares_no_files_and_loses_a_worker(expected, cluster):
    far, address = cluster
    with ExitStack() as stack:
        doomed = stack.enter_context(started("dask", f"worker --nthreads 1 --no-nanny {DASK}", far))
        client = stack.enter_context(Client(address, set_as_default=False))
        client.wait_for_workers(2, timeout=120)
        flags = f"--out cut --checkpoint-every 0 --scheduler {address}"
        study = stack.enter_context(started("adlr", f"{STUDY} {flags}"))

        wait_for(has_checkpoint, study)
        wait_for(lambda: all(client.processing().values()), study)
        doomed.kill()
        assert len(numbers("cut")) < len(expected)
        output = study.communicate(timeout=240)[0]
        assert study.returncode == 0, output
    assert numbers("cut") == expected
    assert {path.name for path in far.iterdir()} <= {"scheduler.json"}


@pytest.mark.parametrize(("limit", "count"), [(2**20, 1), (3.5 * 2**30, 3), (2**40, 8)])
def test_workers_fit_a_containers_memory(monkeypatch, limit, count):
    monkeypatch.setattr(workers, "CPU_COUNT", 8)
    monkeypatch.setattr(workers, "MEMORY_LIMIT", limit + psutil.Process().memory_info().rss)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**40))
    assert workers.count_that_fits(workers.Terms(b"", "cpu", 30), model_bytes=1_000) == count


@pytest.fixture(params=["local", "cluster"])
def scheduler(request):
    if request.param == "local":
        yield ""
        return
    here = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **here) as cluster:
        yield f"--scheduler {cluster.scheduler_address}"


def test_a_task_that_kills_its_workers_is_named(scheduler):
    Path("task.py").write_text(
        TASK.replace("from my_layers import Network", "import multiprocessing, os, torch.nn as nn")
        + "Network = lambda: multiprocessing.parent_process() and os._exit(1) or nn.Linear(5, 1)"
    )
    assert "workers keep dying on" in adlr(f"{STUDY} {scheduler}", status=2)
