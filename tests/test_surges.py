"""Gradients far larger than any before: a corrupt label, or targets that jump."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DRIFT_KINDS,
    KINDS,
    backward,
    batch,
    flat,
    held_out,
    network,
    setup,
    through_file,
    train,
    wrapping,
)

import adlr


def surge(model, optimizer, step):
    """One step on a batch in which a target holds a code for a missing value."""
    x, y = (tensor.to(next(model.parameters()).dtype) for tensor in batch(step))
    optimizer.zero_grad()
    F.mse_loss(model(x), y.index_fill(0, torch.tensor(0), 999_999)).backward()
    optimizer.step()


def run(model, optimizer, steps, corrupt):
    rates = []
    for step in steps:
        surge(model, optimizer, step) if step in corrupt else train(model, optimizer, [step])
        rates.append(adlr.current_lr(optimizer))
    return rates


@pytest.mark.parametrize("build", [*map(KINDS.get, DRIFT_KINDS), wrapping(torch.optim.SGD)])
def test_a_corrupt_label_does_little_harm_however_often_it_comes_back(build):
    model = network()
    run(model, build(model.parameters(), total_steps=300), range(300), corrupt=(80, 150, 220))
    assert held_out(model) < 0.25  # from 0.9


def test_explain_counts_surges(arithmetic):
    model, optimizer = setup("adamw", total_steps=100)
    run(model, optimizer, range(40), corrupt=())
    assert "Surges" not in adlr.explain(optimizer)
    run(model, optimizer, range(40, 90), corrupt=(40, 79))
    assert "corrupt label: 2, the last 10 steps ago" in adlr.explain(optimizer)


def test_features_survive_targets_that_jump():
    optimizer = adlr.AdLRAdamW(model := network(), total_steps=400)
    for step in range(400):
        x, y = batch(step)
        optimizer.zero_grad()
        F.mse_loss(model(x), (y + 3) * (1 if step < 200 else 100)).backward()
        optimizer.step()
    x, y = batch(10**6, 2_000)
    assert F.mse_loss(model(x) / 100, y + 3) < 0.5 * y.var()


def test_surges_that_recur_within_a_warm_up_do_not_prolong_it_for_ever():
    model, optimizer = setup("adamw", total_steps=100)
    run(model, optimizer, range(70), corrupt=range(15, 70, 16))
    assert "warming up" not in adlr.explain(optimizer)


@pytest.mark.parametrize("build", [adlr.AdLRAdamW, wrapping(torch.optim.AdamW)])
def test_adams_steps_are_no_longer_after_a_surge_than_before(build):
    torch.manual_seed(0)
    optimizer, lengths = build([weight := torch.randn(30, 30)], total_steps=300), []
    for step in range(170):
        weight.grad, before = torch.randn(30, 30) * (1e4 if step == 100 else 1), weight.clone()
        optimizer.step()
        lengths.append((weight - before).norm() / adlr.current_lr(optimizer))
    assert max(lengths[130:]) < 1.2 * max(lengths[70:100])


@cache
def after_a_surge(kind):
    model, optimizer = setup(kind, torch.float64, total_steps=60)
    return run(model, optimizer, range(45), corrupt=[30]), flat(model)


def test_the_warm_up_begins_again_at_the_next_step():
    rates, _ = after_a_surge("adamw")
    assert rates[31] < 0.1 * rates[30] < rates[40]


@pytest.mark.parametrize("how", ["late", "recorded"])
def test_a_gpus_arithmetic_meets_a_surge_alike(drift_class_kind, how, compute):
    _, expected = after_a_surge(drift_class_kind)
    compute(how)
    torch.testing.assert_close(after_a_surge.__wrapped__(drift_class_kind)[1], expected)


@pytest.mark.parametrize("pause", [31, 32])
def test_a_run_resumes_exactly_just_after_a_surge(drift_kind, pause):
    model, optimizer = setup(drift_kind, torch.float64, total_steps=60)
    run(model, optimizer, range(pause), corrupt=[30])
    resumed = KINDS[drift_kind](model.parameters())
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    train(model, resumed, range(pause, 45))
    assert flat(model).equal(after_a_surge(drift_kind)[1])


@pytest.mark.parametrize("how", ["fixed", "held"])
def test_a_rate_that_the_user_controls_gives_torchs_steps_through_a_surge(how):
    ours, theirs = network(dtype=torch.float64), network(dtype=torch.float64)
    settings = {"weight_decay": 0.0, "betas": (0.9, 0.99), "eps": 1e-8}
    bounds = {"min_lr": 0.01, "max_lr": 0.01} if how == "fixed" else {}
    optimizer = adlr.AdLRAdamW(ours, **bounds, **settings)
    adamw = torch.optim.AdamW(theirs.parameters(), **settings)
    for step in range(40):
        adlr.set_adapting(optimizer, how == "fixed" or step < 20)
        (adamw.param_groups[0]["lr"],) = run(ours, optimizer, [step], corrupt=[30])
        if step == 30:
            surge(theirs, adamw, step)
        else:
            backward(theirs, step)
            adamw.step()
    torch.testing.assert_close(flat(ours), flat(theirs))
