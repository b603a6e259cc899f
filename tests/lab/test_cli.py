import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from commandline import SMALL, adlr, results

from adlr.lab.cli import display
from adlr.lab.run.trainer import News
from adlr.lab.settings import Method, Run, Setup


@pytest.mark.parametrize("optimizer", ["adlr", "adlr-adamw", "adlr-muon", "adlr --rule caffe"])
def test_train(optimizer):
    output = adlr(f"train --steps 250 --seed 3 --optimizer {optimizer}")
    (result,) = results("runs").values()
    assert 0.9 < result["test_accuracy"] == result["curves"]["test_accuracy"]["values"][-1] <= 1
    assert (result["format"], result["seed"], result["settings"]["steps"]) == (2, 3, 250)
    assert result["versions"].keys() == {"adlr", "torch", "python"}
    assert re.search(r"loss .* accuracy .* rate ", output)
    rates = result["curves"]["lr"]["values"]
    assert (rates[-1] < 0.02 * max(rates)) == ("caffe" not in optimizer)


def test_train_takes_auto_unless_a_rule_is_named():
    adlr("train --steps 2 --out default")
    adlr("train --steps 2 --rule drift --out named")
    assert "adlr-auto" in Path("default/result.json").read_text()
    assert "adlr-auto" not in Path("named/result.json").read_text()


def test_train_the_papers_network(cifar):
    adlr(
        "train --model paper --optimizer adlr:paper,gamma1=0,gamma2=0 --steps 3 --augment --out o",
        *("--data", cifar[0] / "py"),
    )
    assert results("o")["o"]["curves"]["lr"] == {"steps": [1, 2, 3], "values": [1e-3] * 3}


def test_options_take_effect():
    names = ("adlr", "adlr,average=true", "adagrad", "adagrad:drift", "prodigy", "prodigy,lr=0.5")
    for name in names:
        adlr(f"train --steps 20 --optimizer {name}")
    adlr("train --steps 20 --precision bfloat16 --out runs/bfloat16")
    assert len({result["test_loss"] for result in results("runs").values()}) == len(names) + 1


def test_anneal_warms_up_and_decays():
    adlr("train --optimizer adam --lr 1 --anneal --steps 40 --out o")
    expected = [0.5, 1, *(left / 38 for left in range(38, 0, -1))]
    assert results("o")["o"]["curves"]["lr"]["values"] == pytest.approx(expected)


def test_compare_shows_divergence_and_goes_on(drawn):
    output = adlr(f"{SMALL} --out a")
    found = {name: result["test_accuracy"] for name, result in results("a").items()}
    assert len(found) == 6
    assert [name for name in sorted(found) if found[name] is None] == [
        f"sgd_lr=1000000000.0_seed={seed}" for seed in (0, 1)
    ]
    assert "diverged" in output
    assert "finds its own rate" in output
    assert "<td>diverged</td>" in Path("a/report.html").read_text("utf-8")


def test_a_study_in_which_every_run_diverges_is_reported(drawn):
    flags = "--optimizer sgd,lr=1e30 --optimizer sgd,lr=1e31 --steps 20 --tests 1 --seeds 1"
    output = adlr(f"compare {flags}")
    assert "No optimizer won" in output
    assert len(re.findall(r"sgd lr=\S+ +1e3. +diverged", output)) == 2


def test_every_optimizer_starts_from_the_same_weights_and_batch():
    names = "adlr adlr:paper adlr-muon sgd adamw adagrad adadelta muon prodigy schedule-free"
    flags = [f"--optimizer={n}" for n in (*names.split(), "torch.optim.NAdam,betas=(.8,.9)")]
    adlr("compare --no-search --steps 3 --seeds 2 --lr 1e-2 --out a", *flags)
    runs = results("a").values()
    assert len({(run["seed"], run["curves"]["loss"]["values"][0]) for run in runs}) == 2
    assert len({run["test_loss"] for run in runs}) > 20


def test_paper_shows_the_published_table(cifar):
    output = adlr("paper --steps 2 --seeds 1 --batch-size 100 --data", cifar[0] / "py")
    assert re.search(r"Adam +17.2±8.3 +74.7±1.0 +78.1±0.5 +68.7±0.5", output)
    assert "best check" not in output
    settings = [result["settings"] for result in results("runs/paper").values()]
    assert {(s["optimizer"], s["rule"], s["lr"], s["model"]) for s in settings} == {
        (*pair, 10.0**-power, "paper")
        for pair in (("adlr", "caffe"), ("sgd", None), ("adam", None))
        for power in (2, 3, 4, 5)
    }
    assert not any(s["anneal"] or s["search"] for s in settings)
    assert re.search(r"default:\s+100;.*default:\s+80000;", adlr("paper --help"), re.DOTALL)


def test_a_toml_file_gives_options_and_flags_win():
    Path("my study").mkdir()
    text = '\ufeffout = "o"\nsteps = 99\nseeds = 1\nbatch-size = 7\nlr = 0.5\naugment = true\n'
    text += "search = false\n"
    text += 'optimizer = ["adlr:paper,product=raw,gamma1=1e-5", "sgd,lr=0.25"]\n'
    Path("my study/s.toml").write_text(text, "utf-8", newline="\r\n")
    adlr("compare --config 'my study/s.toml' --steps 2")
    ours, sgd = (result["settings"] for _, result in sorted(results("my study/o").items()))
    assert (ours["steps"], ours["batch_size"], ours["augment"], ours["lr"]) == (2, 7, True, 0.5)
    assert (ours["options"], sgd["lr"]) == ({"product": "raw", "gamma1": 1e-5}, 0.25)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step = 3", "step is none of out, data"),
        ("steps = 1.5", "--steps"),
        ("steps = [1]", "steps takes one value"),
        ("lr = []", "lr takes one value, or a list"),
        ('out = ""', "out takes one value"),
        ("steps: 3", "line 1"),
    ],
)
def test_a_bad_toml_file_is_explained(text, message):
    Path("s.toml").write_text(text)
    assert message in adlr("compare --config s.toml", status=2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --lr -1", "--lr must be above 0 and finite, not -1.0"),
        ("compare --lr nan", "not nan"),
        ("train --rule adam", "rule must be one of drift, paper, caffe"),
        ("compare --optimizer adlr:x", "rule must be one of"),
        ("train --optimizer adlr:caffe,gamma1=0.1", "the caffe rule has no gamma1"),
        ("train --optimizer sgd,gamma2=1", "unexpected keyword argument 'gamma2'"),
        ("train --optimizer adlr-muon --rule paper", "adlr-muon has no rule paper"),
        ("train --optimizer lion", "not 'lion'"),
        ("train --optimizer no_such.Lion", "needs no_such: install it"),
        ("train --optimizer pathlib.Path", "no subclass of torch.optim.Optimizer"),
        ("train --optimizer torch.optim.LBFGS", "closure"),
        ("train --optimizer sgd,momentum=exit(1)", "cannot read the optimizer"),
        ("train --optimizer adam,lr=[1,2]", "train takes one rate"),
        ("train --optimizer adam,betas=[0.9]", "adam betas=[0.9]: "),
        ("train --optimizer torch.optim.SparseAdam", "dense gradients"),
        ("train --optimizer adlr:paper --rule caffe", "disagree"),
        ("train --model vgg", "not 'vgg'"),
        ("train --model paper", "not 8 x 8"),
        ("train --data nowhere", "nowhere does not exist"),
        ("train --data .", "needs a subfolder of pictures"),
        ("train --optimizer adlr-auto,lr=1e-3", "bound it with max_lr"),
        ("train --device gpu", "cannot train on gpu"),
        ("train --optimizer sgd,schedule=step", "one of linear, constant"),
        ("compare --validation 0", "a search needs a validation split"),
        ("train --size 9", "--size is for folders of pictures"),
        ("train --task nowhere.py:f", "with a file that exists"),
        ("train --task a.py:f --data b", "leave out --data"),
        ("train --config nowhere.toml", "nowhere.toml"),
        ("report .", "holds no results"),
        ("predict . a.png", "model.safetensors"),
    ],
)
def test_a_bad_argument_gets_one_line_and_leaves_nothing(command, message):
    *before, line = adlr(command, status=2).splitlines()
    assert all(text.startswith("digits: 1,437 training") for text in before)
    assert message in line
    assert not list(Path().iterdir())


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize("arguments", [["train", "--help"], ["report", "o"]], ids=str)
def test_help_and_report_load_no_torch(arguments):
    adlr("train --steps 2 --out o")
    done = python(
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules));"
        f"sys.argv[1:] = {arguments}; from adlr.__main__ import main; main()"
    )
    assert "optimizer" in done.stdout
    assert done.stdout.endswith("False\n")


def test_without_the_extra_it_says_how_to_install_it():
    done = python("import sys; sys.modules['typer'] = None; from adlr.__main__ import main; main()")
    assert done.returncode == 1
    assert 'pip install ".[lab]"' in done.stderr
    assert "Traceback" not in done.stderr


def test_a_process_that_has_trained_ends_in_silence():
    done = python(
        "import sys; sys.argv[1:] = ['train', '--steps', '2'];"
        "from adlr.__main__ import main; import torch._dynamo; main()"
    )
    progress, *more = done.stderr.splitlines()
    assert (done.returncode, more) == (0, [])
    assert "100%" in progress


def test_an_ascii_terminal_gets_the_report():
    adlr(f"{SMALL} --out é")
    command, ascii_only = (
        [sys.executable, "-m", "adlr", "report", "é"],
        {"PYTHONIOENCODING": "ascii"},
    )
    done = subprocess.run(command, capture_output=True, env=os.environ | ascii_only, check=True)
    assert re.search(rb"\d\+/-\d", done.stdout)


def test_progress_reaches_a_file_before_the_end(monkeypatch):
    monkeypatch.setattr(display, "LOG_SECONDS", (0, 0))
    output = adlr("train --steps 4 --checkpoint-every 0")
    assert re.findall(r" (\d+)% ", output)[:2] == ["50", "75"]


def test_a_grid_says_how_long_it_will_take(capsys):
    run = Run(Setup("", "", "", 1_000, 1), Method("sgd"), 0)
    with display.study_bar(SimpleNamespace(count=lambda: 2)) as show:
        show(run, News(100, 60.0), 25)
    assert "About 2 hours for 25 runs" in capsys.readouterr().out  # 24,900 steps of 0.6 s, by 2


def test_a_lack_of_memory_is_one_line():
    task = "import torch\nf = lambda: torch.empty(2**60, dtype=torch.uint8)"
    Path("task.py").write_text(task)
    assert "out of memory: lower --batch-size" in adlr("train --task task.py:f", status=2)
