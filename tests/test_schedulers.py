import warnings

import pytest
import torch
from harness import backward, flat, held_out, setup, train, trained
from torch.optim import lr_scheduler as lrs

import adlr

STEPS = 300
SCHEDULERS = {
    "LambdaLR": lambda o: lrs.LambdaLR(o, lambda t: 1 - t / STEPS),
    "MultiplicativeLR": lambda o: lrs.MultiplicativeLR(o, lambda t: 0.99),
    "StepLR": lambda o: lrs.StepLR(o, 120, 0.3),
    "MultiStepLR": lambda o: lrs.MultiStepLR(o, [150, 250]),
    "ConstantLR": lambda o: lrs.ConstantLR(o, 0.3, 30),
    "LinearLR": lambda o: lrs.LinearLR(o, 0.01, total_iters=30),
    "ExponentialLR": lambda o: lrs.ExponentialLR(o, 0.99),
    "PolynomialLR": lambda o: lrs.PolynomialLR(o, STEPS, 2),
    "CosineAnnealingLR": lambda o: lrs.CosineAnnealingLR(o, STEPS),
    "CosineAnnealingWarmRestarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 100),
    "CyclicLR": lambda o: lrs.CyclicLR(o, 1e-3, 3e-2, 50),
    "OneCycleLR": lambda o: lrs.OneCycleLR(o, 3e-2, STEPS),
    "ReduceLROnPlateau": lambda o: lrs.ReduceLROnPlateau(o, factor=0.5, patience=60),
    "SequentialLR": lambda o: lrs.SequentialLR(
        o, [lrs.LinearLR(o, 0.01, total_iters=30), lrs.CosineAnnealingLR(o, STEPS - 30)], [30]
    ),
    "ChainedScheduler": lambda o: lrs.ChainedScheduler(
        [lrs.LinearLR(o, 0.1, total_iters=10), lrs.ExponentialLR(o, 0.99)], o
    ),
}


def test_every_scheduler_of_torch_is_listed():
    assert set(SCHEDULERS) == set(lrs.__all__) - {"LRScheduler"}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_trains(kind, name):
    model, optimizer = setup(kind, lr=1e-2)
    scheduler = SCHEDULERS[name](optimizer)
    for step in range(STEPS):
        loss = backward(model, step)
        optimizer.step()
        scheduler.step(*[loss.item()] * (name == "ReduceLROnPlateau"))
    assert held_out(model) < (0.55 if kind in ("paper", "caffe") else 0.3)  # from 0.9


@pytest.mark.parametrize("name", sorted(SCHEDULERS.keys() - {"ReduceLROnPlateau"}))
def test_a_scheduler_is_a_multiplier(kind, name):
    """On a held rate: `lr` over its peak under drift, and over n0 under the other rules."""
    model, optimizer = setup(kind, lr=1e-2)
    scheduler = SCHEDULERS[name](optimizer)
    group, peak, rates = optimizer.param_groups[0], 0, []
    for step in range(STEPS // 2):
        peak = max(peak, group["lr"]) if kind not in ("paper", "caffe") else 1
        rates += [rate * peak / group["lr"] for rate in train(model, optimizer, [step])]
        scheduler.step()
        adlr.set_adapting(optimizer, False)
    assert rates == pytest.approx([rates[0]] * len(rates))


@pytest.mark.parametrize("lr", [1e-3, torch.tensor(1e-3, dtype=torch.float64)], ids=str)
def test_a_constant_scheduler_equals_none(kind, lr):
    model, optimizer = setup(kind, total_steps=60, lr=lr)
    train(model, optimizer, 60, lrs.LambdaLR(optimizer, lambda t: 1))
    assert flat(model).equal(flat(trained(kind, 60, total_steps=60)[0]))


def test_a_decay_applies_once_and_is_not_undone(drift_kind):
    model, optimizer = setup(drift_kind)
    rates = train(model, optimizer, 800, lrs.MultiStepLR(optimizer, [300], 0.1))
    assert rates[300] == pytest.approx(0.1 * rates[299], rel=0.15)
    assert max(rates[300:]) < 0.15 * rates[299]


def test_a_plateau_applies_once(kind):
    model, optimizer = trained(kind, 300)
    adlr.set_adapting(optimizer, False)
    before = adlr.current_lr(optimizer)
    scheduler = lrs.ReduceLROnPlateau(optimizer, patience=0)
    scheduler.step(1.0)
    scheduler.step(2.0)
    assert train(model, optimizer, range(300, 310)) == pytest.approx([before / 10] * 10)


@pytest.mark.parametrize("seed", range(3))
def test_a_long_warm_up_from_zero_neither_winds_up_nor_stalls(drift_kind, seed):
    model, optimizer = setup(drift_kind, seed=seed)
    start = flat(model)
    scheduler = lrs.LambdaLR(optimizer, lambda t: min(1, t / 500))
    assert train(model, optimizer, 1, scheduler) == [0.0]
    assert flat(model).equal(start)
    rates, losses = [], []
    for first in range(1, 700, 10):
        rates += train(model, optimizer, range(first, first + 10), scheduler)
        losses.append(held_out(model))
    twin, twin_optimizer = setup(drift_kind, seed=seed)
    unwarmed, twin_losses = train(twin, twin_optimizer, 480), []
    for first in range(480, 700, 10):
        unwarmed += train(twin, twin_optimizer, range(first, first + 10))
        twin_losses.append(held_out(twin))
    assert max(rates) < 1.5 * max(unwarmed)
    assert sum(losses[48:]) < 1.25 * sum(twin_losses)
    assert max(losses[48:]) < 2 * max(twin_losses)


@pytest.mark.parametrize("kind", ["paper", "caffe"])
def test_a_long_warm_up_from_zero_trains_under_the_other_rules(kind):
    model, optimizer = setup(kind)
    train(model, optimizer, 700, lrs.LambdaLR(optimizer, lambda t: min(1, t / 500)))
    assert held_out(model) < 0.3


def test_a_scheduler_replaces_the_annealing(kind):
    model, optimizer = setup(kind, total_steps=100, min_lr=0.01, max_lr=0.01)
    rates = train(model, optimizer, 100, lrs.ExponentialLR(optimizer, 0.99))
    assert rates == pytest.approx([0.01 * 0.99**t for t in range(100)])


def test_a_late_decay_never_raises_the_rate(drift_kind):
    model, optimizer = setup(drift_kind, total_steps=100, min_lr=0.01, max_lr=0.01)
    rates = train(model, optimizer, 100, lrs.MultiStepLR(optimizer, [80], 0.5))
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] == pytest.approx(0.01 * 21 / 75)


def test_a_warm_up_alone_leaves_the_annealing_on(drift_kind):
    model, optimizer = setup(drift_kind, total_steps=200)
    rates = train(model, optimizer, 200, SCHEDULERS["LinearLR"](optimizer))
    assert rates[-1] < 0.02 * max(rates)


def test_running_past_the_end_warns_and_goes_on(kind):
    with warnings.catch_warnings(action="error"):
        model, optimizer = trained(kind, 20, total_steps=20, min_lr=0.01, max_lr=0.01)
    before = held_out(model)
    with pytest.warns(UserWarning, match="past total_steps=20"):
        rates = train(model, optimizer, range(20, 120))
    assert rates == pytest.approx([0.05 * 0.01] * 100)
    assert held_out(model) < before
