import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from commandline import adlr, numbers, results
from snippets import examples

HEAD = "import torch\nfrom torch import nn\nfrom adlr.lab.task import Task\n"
HEAD += "x = torch.randn(50, 3)\ny = (x[:, 0] > 0).long()\n"


def write_task(returned):
    Path("task.py").write_text(f"{HEAD}def f():\n    return {returned}\n")


def test_the_task_in_the_docs():
    Path("task.py").write_text(examples("docs/your-data.md", "A task of your own")[0])
    flags = "--optimizer adlr-adamw --optimizer sgd --lr 1e-3 --no-search --seeds 1 --steps 200"
    output = adlr(f"compare --task task.py:diabetes --out o {flags}")
    assert "Test loss at the end, by starting rate" in output
    ours = results("o")["adlr-adamw_seed=0"]
    assert ours["test_accuracy"] is None
    assert ours["test_loss"] < 4_000  # the mean alone gives 6,000


def test_scores_and_weights_of_a_classifier():
    write_task("Task(lambda: nn.Linear(3, 2), (x, y), (x[:23], y[:23]))")
    adlr("train --task task.py:f --steps 4 --batch-size 10 --out o")
    torch.manual_seed(0)
    x = torch.randn(50, 3)[:23]
    y, saved = (x[:, 0] > 0).long(), safetensors.torch.load_file("o/model.safetensors")
    logits, result = x @ saved["weight"].T + saved["bias"], results("o")["o"]
    assert result["test_accuracy"] == (logits.argmax(1) == y).sum().item() / 23
    assert result["test_loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, y).item())
    assert "task of your own" in adlr("predict o a.png", status=2)


def test_changed_code_beside_the_task_is_not_mixed_in():
    write_task("Task(lambda: __import__('my_model').build(), (x, y), (x, y))")
    Path("my_model.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(3, 2)\n")
    for _ in range(2):
        adlr("train --task task.py:f --steps 2 --out o")
    Path("my_model.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(3, 2, False)\n")
    assert "other data or code" in adlr("train --task task.py:f --steps 2 --out o", status=2)
    del sys.modules["my_model"]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("3", "must return an adlr.lab.task.Task, not int"),
        ("Task(nn.Linear(3, 2), (x, y), (x, y))", "must build a new module"),
        ("Task(lambda m=nn.Linear(3, 2): m, (x, y), (x, y))", "must build a new module"),
        ("Task(lambda: nn.Linear(3, 1), (x, x[:, :1]), (x, y))", "pass loss="),
        ("Task(lambda: nn.Linear(3, 2), (x.double(), y), (x, y))", "with .float()"),
        ("Task(lambda: nn.Linear(3, 2), (x, y), (x / 0, y))", "row 0 of test holds NaN"),
        ("Task(nn.Tanh, (x, y), 'test.csv')", "test must be tensors, or a dataset"),
        ("Task(lambda: nn.Embedding(2, 3), *[(x.gt(0).long(),) * 2] * 2)", "either of two axes"),
        ("Task(lambda: nn.Linear(3, 2), x, x)", "give a batch_loss"),
        ("Task(lambda: nn.Linear(3, 2), (x, y), (x, y), maximize='f1')", "gives no f1"),
        ("Task(nn.Tanh, (x.numpy(), y), (x, y))", "train must be tensors"),
        ("Task(nn.Tanh, (x, y[:9]), (x, y))", "the tensors of train have [50, 9] rows"),
    ],
)
def test_a_wrong_task_is_explained(returned, message):
    write_task(returned)
    assert message in adlr("train --task task.py:f", status=2)


def test_a_run_whose_steps_are_all_skipped_has_diverged():
    write_task("Task(lambda: nn.Linear(3, 2), (x, y), (x, y), lambda z, _: (0 * z).sqrt().sum())")
    assert "Diverged by step 11" in adlr("train --task task.py:f --steps 100 --out o")
    assert not Path("o/model.safetensors").exists()


def test_runs_leave_pretrained_tensors_and_the_data_alone():
    layers = "nn.ReLU(inplace=True), nn.Linear(3, 2)"
    body = f"def build():\n    net = nn.Sequential({layers})\n    net[1].weight.data = w\n"
    body += "    net[1].bias.data.zero_()\n"
    body += "    net.register_forward_pre_hook(lambda _, a: a[0].sub_(1))\n"
    body += "    return net\nw = torch.ones(2, 3)\nf = lambda: Task(build, (x, y), (x, y))\n"
    Path("task.py").write_text(HEAD + body)
    same = "--optimizer sgd --optimizer sgd,dampening=0 --no-search --lr 0.1 --seeds 1 --steps 20"
    adlr(f"compare --task task.py:f {same} --out o")
    first, second = numbers("o").values()
    assert first["curves"] == second["curves"]


def test_padding_does_not_count_against_the_accuracy():
    padded = "(x, torch.where(x[:, 1] > 0, y, -100))"
    write_task(f"Task(lambda: nn.Linear(3, 2), {padded}, {padded})")
    assert "accuracy 100.0%" in adlr("train --task task.py:f --steps 300")


@pytest.mark.parametrize(
    "loss",
    [
        "-torch.distributions.Normal(z[:, 0], z[:, 1].exp()).log_prob(y).mean()",
        "nn.functional.binary_cross_entropy(z[:, 0].sigmoid(), y.float()) + z.square().mean()",
    ],
)
def test_a_loss_that_refuses_nan_ends_only_its_run(loss):
    write_task(f"Task(lambda: nn.Linear(3, 2), (x, y), (x, y), lambda z, y: {loss})")
    assert "Diverged" in adlr("train --task task.py:f --optimizer sgd --lr 1e9 --steps 5000")
