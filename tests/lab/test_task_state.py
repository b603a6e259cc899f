"""A task may keep state anywhere: no checkpoint and no other run changes its numbers."""

import sys
from pathlib import Path
from types import ModuleType

import pytest
from commandline import adlr, numbers, stopped

from adlr.lab.tasks.own import _modules_in

TASK = """
import random, threading
import numpy as np, torch
from torch import nn
from adlr.lab.task import Task

x, count, rng = torch.randn(40, 3), [0], np.random.default_rng(0)
shared = nn.BatchNorm1d(3, affine=False)

def tick(counter=count):
    counter[0] += 1
    return counter[0]

class Net(nn.Module):
    calls = [0]

    def __init__(self):
        super().__init__()
        self.layer, self.ticks = nn.Linear(3, 3), [0]
        self.register_buffer("kept", torch.zeros(1))
        {build}

    def forward(self, x):
        return self.layer({inputs})

f = lambda: Task(Net, (x, x.sin()), (x, x.sin()), lambda z, y: (z - y).square().mean() * {factor})
"""
# Thresholds, since the step after a checkpoint must notice state that has no effect yet.
HIDDEN = {
    "attribute": {"inputs": "x * (1 + (tick(self.ticks) > 8))"},
    "class attribute": {"inputs": "x * (1 + (tick(self.calls) > 8))"},
    "global in the model": {"inputs": "x * (1 + (tick() > 8))"},
    "global in the loss": {"factor": "(1 + (tick() > 8))"},
    "generator": {"factor": "rng.random()"},
    "first batch": {"inputs": "x - vars(self).setdefault('mean', x.mean())"},
    "module outside the model": {"inputs": "shared(x) + shared.running_mean"},
}
SAVED = {
    "buffer": {"inputs": "x * (1 + (tick(self.kept) > 8))"},
    "Python's stream": {"factor": "random.random()"},
    "numpy's stream": {"factor": "np.random.beta(2, 2)"},
    "cached activation": {"inputs": "setattr(self, 'last', self.layer(x)) or self.last"},
    "lstm": {"build": "self.rnn = nn.LSTM(3, 3)", "inputs": "self.rnn(x)[0]"},
    "parametrised": {"build": "nn.utils.parametrizations.weight_norm(self.layer)"},
    "hook": {"build": "self.register_forward_hook(lambda *_: None)"},
    "sparse": {"build": "self.graph = torch.eye(3).to_sparse()"},
}

FLAGS = "--task task.py:f --optimizer sgd --lr 0.1 --steps 12 --batch-size 8 --tests 1"


def write_task(build="", inputs="x", factor="1"):
    Path("task.py").write_text(TASK.format(build=build, inputs=inputs, factor=factor))


@pytest.mark.parametrize("place", HIDDEN | SAVED)
def test_a_resumed_run_equals_an_unbroken_one(place, monkeypatch):
    write_task(**(HIDDEN | SAVED)[place])
    adlr(f"train {FLAGS} --out whole/o")
    stopped(monkeypatch, after=4)
    adlr(f"train {FLAGS} --checkpoint-every 0 --out cut/o", status=130)
    assert ("starts again" in adlr(f"train {FLAGS} --out cut/o")) == (place in HIDDEN)
    assert numbers("cut") == numbers("whole")


@pytest.mark.parametrize("place", [*HIDDEN, "Python's stream"])
def test_a_workers_second_run_equals_a_run_alone(place):
    write_task(**(HIDDEN | SAVED)[place])
    adlr(f"train {FLAGS} --seed 1 --out alone")
    flags = "--seeds 2 --validation 0 --no-search --no-anneal --checkpoint-every 0"
    adlr(f"compare {FLAGS} {flags} --out o --workers 1")
    assert numbers("o")["sgd_lr=0.1_seed=1"] == numbers("alone")["alone"]


def test_a_run_leaves_no_copy_of_the_task_behind():
    copies = "vars(__import__('builtins')).setdefault('copies', [])"
    build = f"{copies}.append(__import__('weakref').ref(x))"
    write_task(build, factor=f"len({{id(c()) for c in {copies} if c() is not None}})")
    adlr(f"compare {FLAGS} --no-search --seeds 8 --out o --workers 1")
    first, *_, last = (
        run["curves"]["loss"]["values"][0] for _, run in sorted(numbers("o").items())
    )
    assert last < 3 * first  # the loss is multiplied by the number of copies that are alive


def test_a_task_that_cannot_be_copied_is_explained():
    write_task(build="lock.locked()")
    Path("task.py").write_text(Path("task.py").read_text() + "lock = threading.Lock()\n")
    assert "cannot pickle '_thread.lock'" in adlr("train --task task.py:f", status=2)


def test_a_task_may_import_lazily():
    Path("lazy_scale.py").write_text("lazy import math\nhalf = lambda: math.sqrt(0.25)\n")
    for name, factor in {"lazy": "half()", "plain": "0.5"}.items():
        write_task(factor=factor)
        Path("task.py").write_text(
            "lazy from lazy_scale import half\n" + Path("task.py").read_text()
        )
        adlr(f"train --task task.py:f --steps 4 --out {name}")
    assert numbers("lazy")["lazy"]["curves"] == numbers("plain")["plain"]["curves"]


@pytest.mark.parametrize(
    ("file", "own"),
    [
        ("near.py", True),
        ("near/__init__.py", True),
        ("near.cpython-315-x86_64-linux-gnu.so", False),
        ("near.env/lib/near/__init__.py", False),
    ],
)
def test_only_source_beside_a_task_counts_as_its_code(file, own, monkeypatch):
    module = ModuleType("near")
    module.__file__ = str(Path.cwd() / file)
    monkeypatch.setitem(sys.modules, "near", module)
    assert (module in _modules_in(Path.cwd())) == own
