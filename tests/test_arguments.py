import subprocess
import sys

import pytest
import torch
from harness import KINDS, flat, network

import adlr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1e-3}, "lr must be at least 0.*-0.001"),
        ({"lr": float("nan")}, "lr .* nan"),
        ({"lr": 0.0}, "lr must be above 0"),
        ({"weight_decay": -1}, "weight_decay .* -1"),
        ({"total_steps": 0}, "total_steps .* 0"),
        ({"total_steps": 10.5}, "total_steps .* 10.5"),
        ({"min_lr": -1}, "min_lr"),
        ({"min_lr": 1, "max_lr": 0.1}, "max_lr .* 0.1"),
    ],
)
def test_bad_values_are_named(class_kind, options, message):
    with pytest.raises(ValueError, match=message):
        KINDS[class_kind](network().parameters(), **options)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("sgd", {"rule": "adam"}, "rule must be one of drift, paper, caffe, not 'adam'"),
        ("sgd", {"gamma1": 0.1}, "drift rule has no gamma1"),
        ("caffe", {"gamma3": 0}, "caffe rule has no gamma3"),
        ("paper", {"gamma2": -1}, "gamma2 .* -1"),
        ("paper", {"product": "dot"}, "product must be one of cosine, raw"),
        ("sgd", {"momentum": 1}, "momentum .* below 1"),
        ("adamw", {"betas": (0.9, 1.0)}, r"betas\[1\]"),
    ],
)
def test_bad_settings_of_one_kind(kind, options, message):
    with pytest.raises(ValueError, match=message):
        KINDS[kind](network().parameters(), **options)


def test_an_unknown_keyword_is_refused(kind):
    with pytest.raises(TypeError, match="total_step"):
        KINDS[kind](network().parameters(), total_step=5)


@pytest.mark.parametrize("setting", [{"lr": -1}, {"max_lr": 1}, {"total_steps": 9}, {"rule": "x"}])
def test_a_bad_group_is_not_added(class_kind, setting):
    optimizer = KINDS[class_kind](network().parameters())
    with pytest.raises(ValueError, match=next(iter(setting))):
        optimizer.add_param_group({"params": [torch.ones(2)], **setting})
    assert len(optimizer.param_groups) == 1


def test_a_sparse_gradient_is_refused_before_anything_moves(class_kind):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3, sparse=True), torch.nn.Linear(3, 2))
    optimizer = KINDS[class_kind]([{"params": layer.parameters()} for layer in model[::-1]])
    model(torch.tensor([1])).sum().backward()
    before = flat(model)
    with pytest.raises(ValueError, match="sparse"):
        optimizer.step()
    assert flat(model).equal(before)


def test_complex_parameters_are_refused(kind):
    with pytest.raises(ValueError, match="complex"):
        KINDS[kind]([torch.ones(2, 2, dtype=torch.complex64)])


def test_current_lr_names_a_foreign_optimizer():
    with pytest.raises(TypeError, match="SGD is not an adlr optimizer"):
        adlr.current_lr(torch.optim.SGD(network().parameters()))


def test_the_core_imports_nothing_but_torch():
    code = (
        "import sys, torch; known = set(sys.modules); from adlr import *;"
        "print(*{m.split('.')[0] for m in set(sys.modules) - known} - sys.stdlib_module_names,"
        "'adlr.lab' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert set(output.split()) - {"torch"} == {"adlr", "False"}
