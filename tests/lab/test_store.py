"""Nothing is lost, mixed or overwritten."""

import errno
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from commandline import SMALL, adlr, contents, numbers, results
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from adlr.lab import methods, weights, worker
from adlr.lab.settings import Method, Run, Setup

EVERY_STEP = "--checkpoint-every 0"


def failing(monkeypatch, after, error):
    """Makes a write fail, after so many good ones."""
    left, fsync = iter(range(after)), os.fsync

    def fail(descriptor):
        if next(left, None) is None:
            raise error
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail)


@pytest.mark.parametrize("optimizer", [*methods.KNOWN, "adlr:caffe", "adlr:paper"])
def test_an_interrupted_run_ends_with_the_same_numbers(optimizer, monkeypatch):
    command = f"train --steps 18 --augment --anneal --validation 0.1 --optimizer {optimizer}"
    adlr(f"{command} --out whole/o")
    with monkeypatch.context() as patch:
        failing(patch, 6, KeyboardInterrupt)
        assert "goes on" in adlr(f"{command} {EVERY_STEP} --out cut/o", status=130)
    assert torch.load("cut/o/checkpoint.pt", weights_only=True)["step_count"] == 5
    adlr(f"{command} --out cut/o")
    assert numbers("cut") == numbers("whole")
    torch.testing.assert_close(*(weights.load(f"{f}/o").state_dict() for f in ("cut", "whole")))
    assert not Path("cut/o/checkpoint.pt").exists()


def test_a_checkpoint_between_two_points_of_the_curve(monkeypatch):
    adlr("train --steps 300 --batch-size 4 --out whole/o")
    with monkeypatch.context() as patch:
        failing(patch, 5, KeyboardInterrupt)
        adlr(f"train --steps 300 --batch-size 4 {EVERY_STEP} --out cut/o", status=130)
    adlr("train --steps 300 --batch-size 4 --out cut/o")
    assert numbers("cut") == numbers("whole")


def test_a_full_disk_stops_a_study_and_it_goes_on(scheduler, monkeypatch):
    adlr(f"{SMALL} --out whole {scheduler}")
    with monkeypatch.context() as patch:
        failing(patch, 12, OSError(errno.ENOSPC, "No space left on device"))
        output = adlr(f"{SMALL} {EVERY_STEP} --out cut {scheduler}", status=2)
    assert re.search(r"No space left on device: 'cut.runs", output)
    assert not list(Path("cut").rglob("*.partial"))
    adlr(f"{SMALL} --out cut {scheduler}")
    assert numbers("cut") == numbers("whole")


def test_the_estimate_leaves_out_what_checkpoints_hold(cifar, scheduler, monkeypatch):
    monkeypatch.setattr(worker, "seconds_for", lambda *_: 100.0)
    command = f"paper --steps 10 --seeds 1 --optimizer sgd --lr 1e-3 {scheduler} --data"
    with monkeypatch.context() as patch:
        failing(patch, 4, KeyboardInterrupt)
        output = adlr(command, cifar[0] / "py", *EVERY_STEP.split(), status=130)
    assert "About 100 seconds" in output
    assert "About 70 seconds" in adlr(command, cifar[0] / "py")


def test_a_damaged_checkpoint_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        failing(patch, 2, KeyboardInterrupt)
        adlr(f"train --steps 5 {EVERY_STEP} --out o", status=130)
    content = bytearray(Path("o/checkpoint.pt").read_bytes())
    content[len(content) // 2] ^= 1
    Path("o/checkpoint.pt").write_bytes(content)
    assert "checkpoint.pt is damaged" in adlr("train --steps 5 --out o", status=2)


def test_more_seeds_extend_a_study(scheduler):
    adlr(f"{SMALL} --seeds 1 --out o {scheduler}")
    kept = contents("o/runs")
    assert "3 of 3 runs" in adlr(f"{SMALL} --out o {scheduler}")
    assert kept.items() < contents("o/runs").items()
    assert "over 2 seeds" in adlr(f"{SMALL} --seeds 1 --out o")


def test_format_1_folders_open_and_go_on():
    shutil.copytree(Path(__file__).with_name("format_1"), "old")
    (done,) = results("old/study").values()
    output = adlr("compare --steps 10 --seeds 1 --lr 1e-2 --optimizer adlr:caffe --out old/study")
    assert f"{100 * done['test_accuracy']:.1f}" in output
    assert weights.load("old/finished").classes == tuple("0123456789")
    saved = torch.load("old/interrupted/checkpoint.pt", weights_only=True)
    adlr("train --steps 10 --optimizer adlr --out old/interrupted")
    resumed, whole = (results("old")[name] for name in ("interrupted", "finished"))
    assert resumed["seconds"] >= round(saved["seconds"], 3)
    before, rates = (run["curves"]["lr"]["values"] for run in (saved, resumed))
    assert rates[:6] == pytest.approx([*before, before[-1] * 5 / 6])  # the annealing's next step
    assert resumed["test_loss"] == pytest.approx(whole["test_loss"], rel=1e-3)


@pytest.mark.parametrize(
    "command",
    ["train --steps 3", "train --steps 2 --seed 1", "train --steps 2 --rule caffe", SMALL],
)
@pytest.mark.parametrize("owner", ["adlr", "someone", "another program"])
def test_other_work_is_never_overwritten(command, owner):
    if owner == "adlr":
        adlr("train --steps 2 --out o")
    else:
        Path("o").mkdir()
        Path("o", "result.json" if owner == "someone" else "adlr.json").write_text("[1]")
    before = contents("o")
    assert re.search("other work|not adlr's", adlr(f"{command} --out o", status=2))
    assert contents("o") == before


def test_a_folder_in_use_is_refused():
    Path("o").mkdir()
    with FileLock("o/.lock"):
        assert "another adlr command" in adlr("train --out o", status=2)


@given(st.lists(st.text(max_size=99), min_size=2, max_size=2, unique=True))
def test_each_setting_has_a_safe_folder_of_its_own(values):
    setup = Setup("", "", "", 1, 1)
    a, b = (Run(setup, Method("x.Y", options={"k": value}), 0).name for value in values)
    assert a.lower() != b.lower()
    assert re.fullmatch(r"[\w.=-]{1,120}", a, re.ASCII)
