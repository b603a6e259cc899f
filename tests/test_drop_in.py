"""Code and checkpoints that were made for torch's optimizers, and what a user is told."""

import warnings

import pytest
import torch
from harness import (
    KINDS,
    backward,
    flat,
    network,
    setup,
    through_file,
    train,
    trained,
    wrapping,
)
from torch import nn, optim

import adlr


def said(action):
    with warnings.catch_warnings(record=True, action="always") as caught:
        action()
    return [str(warning.message) for warning in caught]


def test_torchs_choices_of_kernel_change_nothing(kind):
    choices = {"fused": True, "foreach": False, "capturable": True, "differentiable": False}
    assert flat(trained(kind, 5, **choices)[0]).equal(flat(trained(kind, 5)[0]))
    with pytest.raises(ValueError, match="not differentiable"):
        setup(kind, differentiable=True)


def test_maximising_the_negative_is_minimising(class_kind):
    up = trained(class_kind, 40, scale=-1.0, maximize=True, weight_decay=0.1)[0]
    assert flat(up).equal(flat(trained(class_kind, 40, weight_decay=0.1)[0]))


def test_a_wrapped_optimizer_may_maximise():
    def run(sign):
        model = network()
        train(model, wrapping(optim.Adamax, maximize=sign < 0)(model.parameters()), 40, scale=sign)
        return flat(model)

    assert run(-1.0).equal(run(1.0))


def test_caffe_has_no_nesterov():
    with pytest.raises(ValueError, match="no nesterov"):
        setup("caffe", nesterov=True)


def plain_run(build, steps):
    model = network(dtype=torch.float64)
    optimizer = build(model.parameters())
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / 100)
    for step in range(steps):
        backward(model, step)
        optimizer.step()
        scheduler.step()
    return model, through_file(optimizer.state_dict())


@pytest.mark.parametrize(
    ("plain", "ours"),
    [
        (optim.AdamW, lambda model: adlr.AdLRAdamW(model.parameters())),
        (optim.AdamW, adlr.auto),
        (optim.AdamW, wrapping(optim.AdamW)),
        (lambda params, lr: optim.SGD(params, lr, 0.9), adlr.AdLR),
    ],
    ids=["class", "auto", "wrapped", "sgd"],
)
def test_a_plain_checkpoint_goes_on_with_the_step_that_torch_would_take(plain, ours):
    model, saved = plain_run(lambda params: plain(params, lr=0.01), 40)
    optimizer = ours(model)
    optimizer.load_state_dict(saved)
    assert train(model, optimizer, [40]) == pytest.approx([0.006])
    expected = plain_run(lambda params: plain(params, lr=0.01), 41)[0]
    torch.testing.assert_close(flat(model), flat(expected))


def test_auto_takes_an_adamw_checkpoint_where_it_would_choose_muon():
    model = nn.Sequential(*[nn.Linear(6, 6) for _ in range(4)], nn.Linear(6, 1))
    plain, optimizer = optim.AdamW(model.parameters()), adlr.auto(model, total_steps=9)
    backward(model, 0)
    plain.step()
    optimizer.load_state_dict(plain.state_dict())
    train(model, optimizer, 1)
    assert "AdLRAdamW with the drift rule, after step 2 of 9" in str(optimizer)


@pytest.mark.parametrize(
    ("kind", "plain"),
    [
        ("adamw", optim.Adamax),
        ("adamw", lambda params: optim.Adam(params, weight_decay=0.1)),
        ("sgd", lambda params: optim.RMSprop(params, momentum=0.9)),
    ],
)
def test_another_optimizers_checkpoint_is_refused(kind, plain):
    with pytest.raises(ValueError, match="not from the optimizer that"):
        setup(kind)[1].load_state_dict(plain_run(plain, 2)[1])


def test_a_checkpoint_with_no_state_keeps_its_decay():
    model, saved = plain_run(lambda params: optim.SGD(params, 0.01), 90)
    optimizer = adlr.AdLR(model)
    optimizer.load_state_dict(saved)
    assert train(model, optimizer, 1) == pytest.approx([0.001])


def test_a_wrapped_optimizers_own_checkpoint_keeps_its_moments_and_its_place():
    model, saved = plain_run(optim.Adamax, 40)
    optimizer = adlr.Adaptive(optim.Adamax(model.parameters()), total_steps=100)
    optimizer.load_state_dict(saved)
    assert optimizer.state[model[0].weight]["exp_inf"].equal(saved["state"][0]["exp_inf"])
    assert max(train(model, optimizer, range(40, 70))) < 0.1
    assert "after step 70 of 100" in str(optimizer)


def test_what_the_constructor_was_given_wins_over_what_is_loaded(kind):
    model, first = trained(kind, 20, min_lr=1e-3)
    optimizer = KINDS[kind](model.parameters(), max_lr=1e-5, average=True)
    optimizer.load_state_dict(through_file(first.state_dict()))
    assert train(model, optimizer, [20]) == [1e-5]
    last = flat(model)
    with adlr.averaged(optimizer):
        assert flat(model).equal(last)  # the average has begun anew
    plain = KINDS[kind](model.parameters(), average=False)
    plain.load_state_dict(optimizer.state_dict())
    assert train(model, plain, [21]) == [1e-5]
    assert "average" not in plain.state[model[0].weight]


def test_an_lr_that_is_not_the_rate_is_named_once(drift_kind):
    (message,) = said(lambda: trained(drift_kind, 5, lr=2e-5, total_steps=5))
    assert "lr=2e-05 is not the learning rate" in message


def test_a_run_with_no_end_is_told_so_once(drift_class_kind):
    (message,) = said(lambda: trained(drift_class_kind, 30))
    assert all(remedy in message for remedy in ("total_steps", "scheduler", "average=True"))


def scheduled():
    model, optimizer = setup("adamw")
    train(model, optimizer, 5, optim.lr_scheduler.StepLR(optimizer, 1_000))


@pytest.mark.parametrize(
    "run",
    [
        lambda: trained("adamw", 5, total_steps=5),
        lambda: trained("adamw", 5, average=True),
        scheduled,
        lambda: trained("caffe", 5, lr=1e-5),
        lambda: adlr.Adaptive(optim.RMSprop(network().parameters())),
    ],
)
def test_nothing_is_said_of_a_sound_run(run):
    assert said(run) == []
