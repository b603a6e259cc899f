"""The drift rule on awkward problems, and with users who meddle between steps."""

from copy import deepcopy
from functools import cache

import pytest
import torch
from harness import (
    KINDS,
    backward,
    batch,
    flat,
    held_out,
    loss_on,
    network,
    setup,
    train,
    trained,
    undisturbed,
)
from torch import nn

import adlr

STEPS = 600
GOOD = 0.125  # the noise alone gives 0.09


@pytest.mark.parametrize("lr", [1e-8, 1.0])
def test_the_starting_lr_has_no_effect(drift_kind, lr):
    assert flat(trained(drift_kind, 60, lr=lr)[0]).equal(flat(trained(drift_kind, 60)[0]))


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_scale_of_the_loss_has_no_effect(drift_kind, scale):
    def run(steps, dtype, **options):
        scaled, _ = trained(drift_kind, steps, dtype, scale=scale, total_steps=STEPS, **options)
        return scaled, undisturbed(drift_kind, steps, dtype, total_steps=STEPS)

    scaled, plain = map(held_out, run(STEPS, torch.float32))
    assert max(scaled, plain) < GOOD
    if drift_kind == "muon":  # which blows up rounding to 2% of the loss, so it goes step for step
        models = run(120, torch.float64, eps=1e-12 * scale)
        torch.testing.assert_close(*map(flat, models), rtol=0, atol=1e-6)
    else:
        assert scaled == pytest.approx(plain, rel=0.01)


def clip(model, step):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def accumulate(model, step):
    loss_on(model, *batch(-1 - step)).backward()


def freeze(model, step):
    if 100 <= step < 200:
        model[:3].zero_grad()


def prune(model, step):
    if step >= 100:
        model[2].weight.data[:, ::3] = 0


def overwrite(model, step):
    if step in (30, 150):
        model.load_state_dict(network(step).state_dict())


def spike(model, step):
    if step in (0, 20):
        for weight in model.parameters():
            weight.grad *= 100


@pytest.mark.parametrize("meddle", [clip, accumulate, freeze, prune, overwrite, spike])
def test_meddling_between_steps(drift_kind, meddle):
    model, optimizer = setup(drift_kind, total_steps=STEPS)
    for step in range(STEPS):
        backward(model, step)
        meddle(model, step)
        optimizer.step()
    assert held_out(model) < GOOD


def minimise(kind, weights, loss, steps):
    optimizer = KINDS[kind](weights, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return loss().item()


def test_a_separable_set_is_fitted_without_noise(drift_kind):
    model, (x, y) = network(), batch(0, 64)
    criterion = nn.BCEWithLogitsLoss()
    loss = minimise(
        drift_kind, model.parameters(), lambda: criterion(model(x), y.gt(0).float()), 500
    )
    assert loss < 0.01


@pytest.mark.parametrize("start", [0, 1e-6])
def test_weights_that_start_at_nothing_go_far(drift_kind, start):
    torch.manual_seed(0)
    weight, target = nn.Parameter(start * torch.randn(8, 8)), 30 * torch.randn(8, 8)
    assert minimise(drift_kind, [weight], lambda: (weight - target).square().mean(), STEPS) < 1


def test_a_saddle_is_left(drift_kind):
    torch.manual_seed(0)
    target = torch.randn(20, 2) @ torch.randn(2, 20)
    left, right = (nn.Parameter(1e-4 * torch.randn(20, 4)) for _ in range(2))

    def loss():
        return ((left @ right.T - target).square() * 2 * torch.rand(20, 20)).mean()

    assert minimise(drift_kind, [left, right], loss, STEPS) < 0.01


@cache
def trained_by_torch():
    """Weights that do not change with our rule."""
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 1_000)
    for step in range(1_000):
        backward(model, step)
        optimizer.step()
        scheduler.step()
    assert held_out(model) < 0.105
    return model


def test_trained_weights_are_not_thrown_away(drift_kind):
    model = deepcopy(trained_by_torch())
    before = held_out(model)
    optimizer = KINDS[drift_kind](model.parameters(), total_steps=200)
    train(model, optimizer, range(1_000, 1_200))
    assert adlr.current_lr(optimizer) > 0
    assert held_out(model) < 1.03 * before
