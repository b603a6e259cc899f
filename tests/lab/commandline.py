"""Runs the command, and reads what it wrote."""

import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from typer.testing import CliRunner

from adlr.lab.cli import app

SMALL = (
    "compare --no-search --steps 20 --seeds 2 --lr 1e-2 --lr 1e9 --optimizer sgd --optimizer adlr"
)


def adlr(command, *paths, status=0):
    arguments = [*shlex.split(command), *map(str, paths)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@contextmanager
def started(module, command, folder=".", output=subprocess.PIPE):
    """A process in a group of its own, which ends with the block."""
    process = subprocess.Popen(
        [sys.executable, "-m", module, *command.split()],
        cwd=folder,
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def wait_for(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def results(folder):
    return {p.parent.name: json.loads(p.read_text()) for p in Path(folder).rglob("result.json")}


def numbers(folder):
    """All of each result but its times."""
    timeless = {"seconds": None}
    return {
        k: r | timeless | {"curves": r["curves"] | timeless} for k, r in results(folder).items()
    }


def stopped(monkeypatch, after, error=KeyboardInterrupt):
    """Makes one write fail, after so many good ones."""
    count, fsync = itertools.count(), os.fsync

    def fail(descriptor):
        if next(count) == after:
            raise error
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
