import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from typer.testing import CliRunner

from adlr.lab import report, sweep
from adlr.lab.cli import app
from adlr.lab.settings import Setup
from adlr.lab.stats import Cell, Table

SMALL = "compare --steps 20 --seeds 2 --lr 1e-2 --lr 1e9 --optimizer sgd --optimizer adlr"


def adlr(command, *paths, status=0):
    result = CliRunner().invoke(app, [*command.split(), *map(str, paths)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def results(folder):
    return {p.parent.name: json.loads(p.read_text()) for p in folder.rglob("result.json")}


def accuracies(folder):
    return {name: result["test_accuracy"] for name, result in results(folder).items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("optimizer", ["adlr", "adlr-adamw", "adlr-muon", "adlr --rule caffe"])
def test_train(optimizer):
    output = adlr(f"train --steps 250 --seed 3 --optimizer {optimizer}")
    (result,) = results(Path("runs")).values()
    assert 0.9 < result["test_accuracy"] == result["curves"]["accuracy"]["values"][-1] <= 1
    assert (result["format"], result["seed"], result["settings"]["steps"]) == (1, 3, 250)
    assert result["versions"].keys() == {"adlr", "torch", "python"}
    assert re.search(r"loss .* accuracy .* rate ", output)
    rates = result["curves"]["lr"]["values"]
    assert (rates[-1] < 0.02 * max(rates)) == ("caffe" not in optimizer)


def test_train_the_papers_network(cifar):
    adlr(
        "train --model paper --rule paper --gamma1 0 --gamma2 0 --steps 3 --augment --out o --data",
        cifar[0] / "py",
    )
    assert results(Path("o"))["o"]["curves"]["lr"] == {"steps": [1, 2, 3], "values": [1e-3] * 3}


def test_compare_shows_divergence_and_goes_on():
    output = adlr(f"{SMALL} --out a")
    found = accuracies(Path("a"))
    assert len(found) == 6
    assert [name for name in sorted(found) if found[name] is None] == [
        f"sgd_lr=1000000000.0_seed={seed}" for seed in (0, 1)
    ]
    page = Path("a/report.html").read_text("utf-8")
    assert "diverged" in output
    assert "needs none" in output
    assert "<td>diverged</td>" in page
    assert page.count("<svg") == 6
    assert not re.search(r"""(src|href)=["'](?!#)|url\((?!#)""", page)


def test_compare_repeats_resumes_and_extends(monkeypatch):
    adlr(f"{SMALL} --out a")
    adlr(f"{SMALL} --seeds 1 --out b")
    kept, trained, train = contents(Path("b/runs")), [], sweep.train
    monkeypatch.setattr(sweep, "train", lambda run, *rest: trained.append(run) or train(run, *rest))
    adlr(f"{SMALL} --out b")
    assert [run.seed for run in trained] == [1, 1, 1]
    assert kept.items() <= contents(Path("b/runs")).items()
    assert accuracies(Path("a")) == accuracies(Path("b"))


def test_a_format_1_folder_is_read_and_not_run_again(monkeypatch):
    shutil.copytree(Path(__file__).with_name("format_1"), "old")
    monkeypatch.setattr(sweep, "train", None)
    output = adlr("compare --steps 10 --seeds 1 --lr 1e-2 --optimizer adlr:caffe --out old")
    (accuracy,) = accuracies(Path("old")).values()
    assert f"{100 * accuracy:.1f}" in output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --lr -1", "--lr must be above 0 and finite, not -1.0"),
        ("compare --lr nan", "not nan"),
        ("train --rule adam", "rule must be one of drift, paper, caffe"),
        ("compare --optimizer adlr:x", "rule must be one of"),
        ("train --rule caffe --gamma1 0.1", "the caffe rule has no gamma1"),
        ("train --optimizer sgd --gamma2 1", "sgd has no gamma2"),
        ("train --optimizer adlr-muon --rule paper", "adlr-muon has no rule paper"),
        ("train --optimizer lion", "not 'lion'"),
        ("train --model vgg", "not 'vgg'"),
        ("train --model paper", "not 8 x 8"),
        ("train --data nowhere", "nowhere does not exist"),
        ("train --data .", "lacks data_batch_1"),
    ],
)
def test_a_bad_argument_gets_one_line_and_leaves_nothing(command, message):
    (line,) = adlr(command, status=2).splitlines()
    assert message in line
    assert not list(Path().iterdir())


@pytest.mark.parametrize("command", ["train --steps 3", "train --steps 2 --seed 1", SMALL])
@pytest.mark.parametrize("owner", ["adlr", "someone", "another program"])
def test_other_work_is_never_overwritten(command, owner):
    if owner == "adlr":
        adlr("train --steps 2 --out o")
    else:
        Path("o").mkdir()
        Path("o", "result.json" if owner == "someone" else "adlr.json").write_text("[1]")
    before = contents(Path("o"))
    assert re.search("other work|not adlr's", adlr(f"{command} --out o", status=2))
    assert contents(Path("o")) == before


def test_a_folder_in_use_is_refused():
    Path("o").mkdir()
    with FileLock("o/.lock"):
        assert "another adlr command" in adlr("train --out o", status=2)


def test_a_cell_counts_its_diverged_runs():
    cell = Cell([{"test_accuracy": accuracy} for accuracy in (0.5, None, 0.7)])
    assert str(cell) == "60.0 ± 14.1 (1 of 3 diverged)"


def test_names_stay_text_in_the_report():
    adlr("train --steps 2 --out o")
    result = results(Path("o"))["o"]
    result["settings"]["optimizer"] = name = "<script>$x^$"
    page = report.render(Setup(name, "", name, 2, 1, False, ""), Table.of([result]))
    assert "<script" not in page
    assert "&lt;script&gt;" in page


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_help_loads_no_torch():
    done = python(
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules));"
        "sys.argv[1:] = ['train', '--help']; from adlr.__main__ import main; main()"
    )
    assert "--optimizer" in re.sub(r"\x1b\[[\d;]*m", "", done.stdout)
    assert done.stdout.endswith("False\n")


def test_without_the_extra_it_says_how_to_install_it():
    done = python("import sys; sys.modules['typer'] = None; from adlr.__main__ import main; main()")
    assert done.returncode == 1
    assert 'pip install ".[lab]"' in done.stderr
    assert "Traceback" not in done.stderr
