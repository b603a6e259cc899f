"""Nothing is lost, mixed or overwritten."""

import errno
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from commandline import SMALL, adlr, contents, numbers, results, stopped
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from adlr.lab import weights
from adlr.lab.run import methods
from adlr.lab.settings import Method, Run, Setup

EVERY_STEP = "--checkpoint-every 0"


@pytest.mark.parametrize("optimizer", [*methods.KNOWN, "adlr:caffe", "adlr:paper"])
def test_an_interrupted_run_ends_with_the_same_numbers(optimizer, monkeypatch):
    command = f"train --steps 18 --augment --anneal --validation 0.1 --optimizer {optimizer}"
    adlr(f"{command} --out whole/o")
    with monkeypatch.context() as patch:
        stopped(patch, 6, KeyboardInterrupt)
        assert "goes on" in adlr(f"{command} {EVERY_STEP} --out cut/o", status=130)
    assert torch.load("cut/o/checkpoint.pt", weights_only=True)["step_count"] == 5
    adlr(f"{command} --out cut/o")
    assert numbers("cut") == numbers("whole")
    torch.testing.assert_close(*(weights.load(f"{f}/o").state_dict() for f in ("cut", "whole")))
    assert not Path("cut/o/checkpoint.pt").exists()


def test_a_checkpoint_between_two_points_of_the_curve(monkeypatch):
    adlr("train --steps 300 --batch-size 4 --out whole/o")
    with monkeypatch.context() as patch:
        stopped(patch, 5, KeyboardInterrupt)
        adlr(f"train --steps 300 --batch-size 4 {EVERY_STEP} --out cut/o", status=130)
    adlr("train --steps 300 --batch-size 4 --out cut/o")
    assert numbers("cut") == numbers("whole")


def test_a_full_disk_stops_a_study_and_it_goes_on(monkeypatch):
    adlr(f"{SMALL} --out whole")
    with monkeypatch.context() as patch:
        stopped(patch, 9, OSError(errno.ENOSPC, "No space left on device"))
        output = adlr(f"{SMALL} {EVERY_STEP} --out cut", status=2)
    assert re.search(r"No space left on device: 'cut.runs", output)
    assert not list(Path("cut").rglob("*.partial"))
    adlr(f"{SMALL} --out cut")
    assert numbers("cut") == numbers("whole")


def test_a_damaged_checkpoint_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        stopped(patch, 2, KeyboardInterrupt)
        adlr(f"train --steps 5 {EVERY_STEP} --out o", status=130)
    content = bytearray(Path("o/checkpoint.pt").read_bytes())
    content[len(content) // 2] ^= 1
    Path("o/checkpoint.pt").write_bytes(content)
    assert "checkpoint.pt is damaged" in adlr("train --steps 5 --out o", status=2)


def test_more_seeds_extend_a_study():
    adlr(f"{SMALL} --seeds 1 --out o")
    kept = contents("o/runs")
    assert "3 of 3 runs" in adlr(f"{SMALL} --out o")
    assert kept.items() < contents("o/runs").items()
    assert "over 2 seeds" in adlr(f"{SMALL} --seeds 1 --out o")


def test_a_stopped_study_may_end_with_fewer_seeds(monkeypatch):
    with monkeypatch.context() as patch:
        stopped(patch, 6)
        adlr(f"{SMALL} --seeds 9 --out o", status=130)
    assert "Unfinished: 4 of 27" in adlr("report o")
    assert "Unfinished" not in adlr(f"{SMALL} --out o")


def test_format_1_folders_open_and_go_on(drawn):
    shutil.copytree(Path(__file__).with_name("format_1"), "old")
    (done,) = results("old/study").values()
    assert f"{100 * done['test_accuracy']:.1f}" in adlr("report old/study")
    flags = "--steps 10 --seeds 1 --lr 1e-2 --optimizer adlr:caffe --out old/study"
    assert "anneal False where this has True" in adlr(f"compare {flags}", status=2)
    output = adlr(f"compare {flags} --no-search --no-anneal")
    assert re.search(r"adlr caffe \(adlr 0.1.0\) +24.2", output)
    assert re.search(r"adlr caffe \(code \w{8}\) +24.2", output)
    assert "by an earlier version" in adlr("train --steps 10 --optimizer adlr --out old/finished")
    assert weights.load("old/finished").classes == tuple("0123456789")
    saved = torch.load("old/interrupted/checkpoint.pt", weights_only=True)
    adlr("train --steps 10 --optimizer adlr --out old/interrupted")
    resumed, whole = (results("old")[name] for name in ("interrupted", "finished"))
    assert resumed["seconds"] >= round(saved["seconds"], 3)
    before, rates = (run["curves"]["lr"]["values"] for run in (saved, resumed))
    assert rates[:6] == pytest.approx([*before, before[-1] * 5 / 6])  # the annealing's next step
    assert resumed["test_loss"] == pytest.approx(whole["test_loss"], rel=1e-3)


MINE = """
import torch
from my_scale import SCALE

class Mine(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr * SCALE)
"""


def test_two_versions_of_an_optimizer_never_share_a_cell(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("my_optimizer.py").write_text(MINE)

    def with_scale(text, command, status=0):
        Path("my_scale.py").write_text(text)
        for name in ("my_optimizer", "my_scale"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        return adlr(f"{command} --optimizer my_optimizer.Mine,lr=0.1 --steps 20", status=status)

    with_scale("SCALE = 1e-6", "compare --seeds 1 --workers 1 --out o")
    output = with_scale("SCALE = 1", "compare --seeds 2 --workers 1 --out o")
    assert len(set(re.findall(r"\(code\s+(\w{8})\)", output))) == 2
    assert len({run["test_loss"] for run in results("o").values()}) == 3
    with_scale("SCALE = 1  # a comment", "compare --seeds 2 --out o")
    assert len(results("o")) == 3
    with_scale("SCALE = 1", "train --out t")
    assert "made by other code" in with_scale("SCALE = 2.0", "train --out t", status=2)


def test_a_result_from_another_study_is_left_out():
    adlr(f"{SMALL} --steps 2 --out short")
    adlr(f"{SMALL} --out o")
    name, before = "runs/sgd_lr=0.01_seed=0/result.json", Path("o/report/table.csv").read_text()
    shutil.copy(f"short/{name}", f"o/{name}")
    shutil.copytree("o/runs/adlr_drift_seed=0", "o/runs/adlr_drift_seed=0 copy")
    assert f"o/{name} is from another study" in " ".join(adlr("report o").split())
    assert len(Path("o/report/runs.csv").read_text().splitlines()) == 1 + 5
    assert "1 of 1 runs" in adlr(f"{SMALL} --out o")
    assert Path("o/report/table.csv").read_text() == before
    assert Path("o", name).read_text() == Path("short", name).read_text()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text('{"format": 2, "co')])
def test_a_study_is_rebuilt_from_its_results(damage):
    adlr(f"{SMALL} --out o")
    before, rows = contents("o/runs"), set(Path("o/report/runs.csv").read_text().splitlines())
    damage(Path("o/adlr.json"))
    adlr("report o")
    assert set(Path("o/report/runs.csv").read_text().splitlines()) == rows
    assert "steps 20 where this has 3" in adlr(f"{SMALL} --steps 3 --out o", status=2)
    adlr(f"{SMALL} --out o")
    assert contents("o/runs") == before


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
