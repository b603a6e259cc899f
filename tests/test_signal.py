"""The signal's known values on a noisy quadratic, and how the rate answers it late in a run."""

import pytest
import torch
from harness import KINDS

import adlr


def descend(weight, optimizer, steps, gradient):
    signals = []
    for _ in range(steps):
        weight.grad = gradient(weight) + torch.randn_like(weight)
        optimizer.step()
        signals.append(adlr.diagnostics(optimizer)["signal"])
    return torch.tensor(signals)


def settled_signal(kind, gradient):
    """At a rate that moves a weight by 0.05 for each unit of gradient, around step 1,250."""
    torch.manual_seed(0)
    weight, rate = torch.randn(4_000), 0.05 if kind == "adamw" else 0.005
    optimizer = KINDS[kind]([weight], min_lr=rate, max_lr=rate)
    return descend(weight, optimizer, 1_500, gradient)[-500:].mean().item()


@pytest.mark.parametrize(("kind", "beta"), [("sgd", 0.9), ("adamw", 0.85)])
@pytest.mark.parametrize("curvature", [0.2, 0.3])
def test_jitter_around_a_minimum(kind, beta, curvature):
    """-1, less what the anchor shares with the weights, and less the curvature over 17 steps."""
    pull, spent = 0.05 * curvature, 1 - beta**17
    shared = 1 / (1 + pull * 1_250 / 3)
    bend = pull * (17 - 2 * beta * spent / (1 - beta**2)) / spent
    expected = -(1 - shared) / (1 + bend)
    assert settled_signal(kind, lambda w: curvature * w) == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_a_random_walk_and_steady_travel(kind):
    assert settled_signal(kind, torch.zeros_like) == pytest.approx(0, abs=0.1)
    assert settled_signal(kind, torch.ones_like) > 5


@pytest.mark.parametrize("kind", ["adamw", "muon", "wrapped"])
def test_units_that_die_lower_a_rate_that_the_signal_would_raise(kind):
    def last_rate(dead_from):
        torch.manual_seed(0)
        weight = 0.1 * torch.randn(32, 32)
        optimizer = KINDS[kind]([weight])
        for step in range(600):
            weight.grad = torch.randn(32, 32)
            weight.grad[16:] *= step < dead_from
            optimizer.step()
        return adlr.current_lr(optimizer)

    never = last_rate(dead_from=600)
    assert last_rate(dead_from=100) < 0.5 * never
    assert last_rate(dead_from=0) > 0.7 * never  # as with the unused rows of an embedding


def test_the_rate_still_reacts_after_100_000_steps():
    torch.manual_seed(0)
    weight = torch.randn(50)
    optimizer = adlr.AdLRAdamW([weight])
    descend(weight, optimizer, 2_000, lambda w: w)
    saved, older = optimizer.state_dict(), 17 * 6_000  # whole intervals between measurements
    shared = saved["param_groups"][0]["adlr"]
    fresh, clock = (shared["numbers"][name] for name in ("fresh", "clock"))
    counts = (shared, "host_step"), (clock, "step"), (fresh, "age"), (fresh, "measured_at")
    for holder, count in (*counts, (saved["state"][0], "step")):
        holder[count] += older
    optimizer.load_state_dict(saved)
    descend(weight, optimizer, 3_000, lambda w: w)
    assert "after step 107,000" in adlr.explain(optimizer)
    settled = adlr.current_lr(optimizer)
    descend(weight, optimizer, 1_000, lambda w: torch.ones_like(w))
    assert adlr.current_lr(optimizer) > 1.5 * settled


def test_a_vanishing_gradient_does_not_lift_the_ceiling():
    torch.manual_seed(0)
    weight, ceilings = torch.randn(8, 8), []
    optimizer = adlr.AdLRAdamW([weight])
    for step in range(300):
        weight.grad = 0.95**step * torch.randn(8, 8)
        optimizer.step()
        ceilings.append(adlr.diagnostics(optimizer)["ceiling"])
    assert max(ceilings) == pytest.approx(ceilings[0])
