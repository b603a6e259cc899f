"""Regressions and linear probes, whose initial weights say little of how far they must go."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from harness import KINDS, flat, through_file, wrapping
from torch import nn

import adlr

SEARCHING = [adlr.AdLRAdamW, adlr.AdLR, wrapping(torch.optim.Adam)]


def regression(scale):
    torch.manual_seed(0)
    x = torch.randn(400, 12)
    return nn.Linear(12, 1), x, scale * (x @ torch.randn(12, 1) + 2 + torch.randn(400, 1))


def fit(model, optimizer, x, y, steps):
    rates = []
    for step in steps:
        rows = slice(step % 10, None, 10)
        optimizer.zero_grad()
        F.mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
        rates.append(adlr.current_lr(optimizer))
    return rates


@pytest.mark.parametrize("build", SEARCHING)
@pytest.mark.parametrize("scale", [0.01, 1, 100, 1e5])
def test_a_regression_reaches_least_squares_whatever_the_unit_of_its_targets(build, scale):
    layer, x, y = regression(scale)
    fit(layer, build(layer.parameters(), total_steps=400), x, y, range(400))
    inputs = F.pad(x, (0, 1), value=1.0)
    least = F.mse_loss(inputs @ torch.linalg.lstsq(inputs, y).solution, y)
    assert F.mse_loss(layer(x), y) < 1.05 * least


def mlp(*norm):
    return nn.Sequential(nn.Linear(12, 32), *norm, nn.ReLU(), nn.Linear(32, 1))


@pytest.mark.parametrize("norm", [[], [nn.LayerNorm(32)]])
@pytest.mark.parametrize("scale", [100, 1e4])
def test_a_network_reaches_large_targets(norm, scale):
    _, x, y = regression(scale)
    model = mlp(*deepcopy(norm))
    fit(model, adlr.auto(model, total_steps=600), x, y, range(600))
    assert F.mse_loss(model(x), y) < 1.5 * scale**2  # the noise alone gives 1


@pytest.mark.parametrize("lone", [True, False])
def test_weight_decay_never_erases_weights_that_have_far_to_go(lone):
    layer, x, y = regression(1e5)
    model = layer if lone else mlp()
    optimizer = adlr.AdLRAdamW(model, weight_decay=0.1, total_steps=400)
    assert 0.1 * max(fit(model, optimizer, x, y, range(400))) <= 1.001 / 50


def test_a_search_resumes_exactly():
    def last_weights(pause):
        layer, x, y = regression(100)
        fit(layer, optimizer := adlr.AdLRAdamW(layer), x, y, range(pause))
        (resumed := adlr.AdLRAdamW(layer)).load_state_dict(through_file(optimizer.state_dict()))
        fit(layer, resumed, x, y, range(pause, 60))
        return flat(layer)

    assert last_weights(5).equal(last_weights(60))


def rate_on_a_steady_slope(kind, weights):
    optimizer = KINDS[kind](weights)
    for weight in weights:
        weight.grad = torch.full_like(weight, 0.1)
    for _ in range(30):
        optimizer.step()
    return adlr.current_lr(optimizer)


@pytest.mark.parametrize(
    ("kind", "outputs", "growth"), [("adamw", 3, 4), ("adamw", 1, 1), ("wrapped", 3, 1)]
)
def test_a_slope_with_no_end_lifts_the_rate_only_so_far_and_a_critics_not_at_all(
    kind, outputs, growth, monkeypatch
):
    def rate():
        torch.manual_seed(0)
        return rate_on_a_steady_slope(kind, list(nn.Linear(20, outputs).parameters()))

    searched = rate()
    monkeypatch.setattr("adlr.rules.drift.survey.lone_outputs", lambda _: 0)
    assert searched == pytest.approx(growth * rate())


def test_a_wide_head_has_no_ceiling_from_its_width_until_its_body_is_unfrozen():
    torch.manual_seed(0)
    body, head = nn.Linear(300, 300).requires_grad_(False), nn.Linear(300, 300)
    body.weight += torch.randn(300, 1) * torch.randn(300) / 20  # as if it were trained
    model = nn.Sequential(body, head)
    optimizer = adlr.AdLRAdamW(model)

    def ceiling():
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight) if weight.requires_grad else None
        optimizer.step()
        numbers = optimizer.state_dict()["param_groups"][0]["adlr"]["numbers"]
        return numbers["fresh"]["relative_ceiling"]

    assert ceiling() == 0.4
    body.requires_grad_()
    assert ceiling() <= 1.01 * 30 / 300
