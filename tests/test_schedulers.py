import warnings
from itertools import cycle

import pytest
import torch
from harness import DRIFT_KINDS, KINDS, backward, flat, held_out, network, setup, train, trained
from torch.optim import lr_scheduler as lrs

import adlr
from adlr.schedule import read_lrs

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

# Each scheduler trains under each rule, and drift's directions take turns.
PAIRS = [
    (kind, name)
    for name, turn in zip(SCHEDULERS, cycle(DRIFT_KINDS))
    for kind in (turn, "paper", "caffe")
]


def test_every_scheduler_of_torch_is_listed():
    assert set(SCHEDULERS) == set(lrs.__all__) - {"LRScheduler"}


@pytest.mark.parametrize(("kind", "name"), PAIRS)
def test_a_scheduler_trains(kind, name):
    model, optimizer = setup(kind, lr=1e-2)
    scheduler = SCHEDULERS[name](optimizer)
    for step in range(STEPS):
        loss = backward(model, step)
        optimizer.step()
        scheduler.step(*[loss.item()] * (name == "ReduceLROnPlateau"))
    assert held_out(model) < (0.55 if kind in ("paper", "caffe") else 0.3)  # from 0.9


@pytest.mark.parametrize(("kind", "name"), [p for p in PAIRS if "ReduceLROnPlateau" not in p])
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


def test_the_lower_of_a_decay_and_the_annealing_holds(kind):
    model, optimizer = setup(kind, total_steps=100, min_lr=0.01, max_lr=0.01)
    rates = train(model, optimizer, 100, lrs.ExponentialLR(optimizer, 0.99))
    ahead = kind in ("paper", "caffe")  # they report the next step's rate
    expected = [0.01 * min(0.99**t, (100 - t - ahead) / 75) for t in range(99)]
    assert rates[:99] == pytest.approx(expected)


def test_a_late_decay_never_raises_the_rate(drift_kind):
    model, optimizer = setup(drift_kind, total_steps=100, min_lr=0.01, max_lr=0.01)
    rates = train(model, optimizer, 100, lrs.MultiStepLR(optimizer, [80], 0.5))
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] == pytest.approx(0.01 / 75)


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


def test_one_cycle_gives_the_same_run_at_any_peak(drift_kind):
    def rates(peak):
        model, optimizer = setup(drift_kind, torch.float64)
        return train(model, optimizer, 100, lrs.OneCycleLR(optimizer, peak, 101))

    assert rates(2e-5) == pytest.approx(rates(1e-3))
    assert rates(0.1) == pytest.approx(rates(1e-3))


@pytest.mark.parametrize("how", ["by hand", "LambdaLR"])
@pytest.mark.parametrize("decays", [True, False])
def test_a_schedule_far_below_lr_comes_to_the_full_rate(how, decays):
    def rates(scale):
        def shape(step):
            return scale * min((step + 1) / 10, (300 - step) / 290 if decays else 1)

        model, optimizer = setup("adamw")
        if how == "LambdaLR":
            return train(model, optimizer, 300, lrs.LambdaLR(optimizer, shape))
        found = []
        for step in range(300):
            optimizer.param_groups[0]["lr"] = 1e-3 * shape(step)
            found += train(model, optimizer, [step])
        return found

    assert sum(rates(0.02)) == pytest.approx(sum(rates(1)), rel=0.25)


@pytest.mark.parametrize("how", ["lr", "removed", "frozen"])
@pytest.mark.parametrize("share", [0.8, 0.01])
def test_stopping_the_fastest_group_leaves_the_others_as_they_were(drift_kind, how, share):
    model = network()
    groups = [{"params": model[:2].parameters()}, {"params": model[2:].parameters()}]
    groups[0]["lr"], groups[1]["lr"] = 1e-3, 1e-3 * share
    optimizer = KINDS[drift_kind](groups, total_steps=100, min_lr=0.01, max_lr=0.01)
    train(model, optimizer, 20)
    if how == "lr":
        optimizer.param_groups[0]["lr"] = 0.0
    elif how == "removed":
        del optimizer.param_groups[0]
    else:
        model[:2].requires_grad_(False)
    before = flat(model[:2])
    rates = train(model, optimizer, range(20, 100))
    full = 0.01 if how == "frozen" else 0.01 * share
    assert rates == pytest.approx([full * min(1, (100 - t) / 75) for t in range(20, 100)])
    assert flat(model[:2]).equal(before)


@pytest.mark.parametrize("endless", [-1, float("inf")])
def test_lightnings_endless_run_has_no_end(endless):
    assert flat(trained("adamw", 9, total_steps=endless)[0]).equal(flat(trained("adamw", 9)[0]))


def test_steps_that_a_gpu_skips_do_not_count_toward_the_end(monkeypatch):
    monkeypatch.setattr("adlr.tensors.hardware.can_read", lambda device: False)
    model, optimizer = trained("adamw", 3, total_steps=10)
    with warnings.catch_warnings(action="error"):
        train(model, optimizer, 4, scale=torch.nan)
        train(model, optimizer, 7)
    with pytest.warns(UserWarning, match="past total_steps=10"):
        train(model, optimizer, 1)


def test_a_tensor_lr_is_moved_to_the_weights():
    (lr,) = read_lrs([{"lr": torch.tensor([0.1])}], torch.device("meta"))
    assert (lr.device.type, lr.dtype, lr.shape) == ("meta", torch.float64, ())
