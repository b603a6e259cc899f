"""The benchmark takes mechanisms out by patches, which would go stale in silence."""

import pytest
import torch
from harness import flat
from torch import nn

import adlr
from benchmarks.quality.ablations import WITHOUT, Without


def structured(rows, columns):
    return torch.randn(rows, 1) * torch.randn(columns) / 10


def last_weights(build, matrices, drift, steps=200, outputs=torch.clone):
    """Gradients are noise plus a drift, and a tenth of them die midway."""
    torch.manual_seed(0)
    weights = nn.ParameterList(matrices())
    optimizer = build(weights)
    for step in range(steps):
        for weight in weights:
            weight.grad = torch.randn_like(weight) + drift(weight.detach())
            weight.grad[: len(weight) // 10] *= step < 40
            weight.grad = outputs(weight.grad)
        optimizer.step()
    return flat(weights)


def narrow():
    return [torch.randn(10, 10) / 4]


def wide():
    return [torch.randn(100, 100) / 10]


def steady(weight):
    return 3.0


def circling(weight):
    first, second = weight.chunk(2)
    return 50 * torch.cat([second, -first]) + 10 * weight


def under_softmax(grad):
    half = grad[: len(grad) // 2]
    return torch.cat([half, -half])


CASES = {
    **dict.fromkeys(["signal", "slack", "dying", "warm-up"], (narrow, torch.clone)),
    **dict.fromkeys(["chase", "lasting-chase"], (narrow, circling)),
    **dict.fromkeys(["reach", "damping", "growth"], (wide, steady)),
    "top": (narrow, steady),
    "floor": (narrow, lambda w: 1e4 * (w - w.round(decimals=2))),
    "travel": (narrow, steady),
    "heads": (lambda: [*narrow(), torch.randn(1, 10) / 4], steady),
    "search": (lambda: [*wide(), torch.zeros(100)], steady),
    "leaps": (lambda: [*wide(), torch.zeros(100)], lambda _: 0.1),
    "building": (lambda: [*wide(), torch.zeros(100)], lambda _: 0.1, 200, under_softmax),
    "surges": (narrow, lambda w: 1e3 * (torch.rand(()) < 0.02)),
    "gentleness": (lambda: [structured(30, 30)], steady),
    "table-rate": (lambda: [torch.randn(300, 8), *narrow()], steady),
    "head-rate": (lambda: [structured(30, 30), structured(30, 30), *narrow()], steady),
}


@pytest.mark.parametrize("mechanism", WITHOUT)
def test_taking_a_mechanism_out_changes_a_run(mechanism):
    without = last_weights(lambda weights: Without(weights, mechanism), *CASES[mechanism])
    assert not without.equal(last_weights(adlr.AdLRAdamW, *CASES[mechanism]))


@pytest.mark.parametrize("mechanism", sorted({*WITHOUT} - {"warm-up", "reach", "gentleness"}))
def test_the_other_mechanisms_leave_the_start_of_a_fine_tune_alone(mechanism):
    case = *CASES["gentleness"], 1
    without = last_weights(lambda weights: Without(weights, mechanism), *case)
    assert without.equal(last_weights(adlr.AdLRAdamW, *case))
