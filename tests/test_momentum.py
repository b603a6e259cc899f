"""Momentum is cut while it is only lag."""

import pytest
import torch
from harness import KINDS, wrapping

import adlr
from adlr.rules.drift.chase import NO_BIAS

ADAMW = wrapping(torch.optim.AdamW, betas=(0.85, 0.99), eps=1e-12, weight_decay=0.0)


def last_move(build, noise=0.0, dtype=torch.float64, spoilt=(), steps=150, **options):
    """Steps down a steady slope, and then one on which the slope has turned."""
    torch.manual_seed(0)
    weight, slope = (torch.randn(2, 12, 12) / 4).to(dtype).unbind()
    optimizer = build([weight := weight.clone()], **options)
    for step in range(steps):
        if step in spoilt:
            weight.grad = torch.full_like(weight, torch.nan)
            optimizer.step()
        weight.grad = slope + noise * torch.randn_like(slope)
        optimizer.step()
    before, weight.grad = weight.clone(), -slope
    optimizer.step()
    return torch.cosine_similarity(weight - before, slope, dim=1).mean().item(), weight, optimizer


@pytest.mark.parametrize("build", [adlr.AdLRAdamW, adlr.AdLRMuon, ADAMW])
def test_it_is_cut_on_a_steady_slope_unless_the_weights_are_trained_or_the_rate_is_pinned(build):
    assert last_move(build)[0] > 0.7
    assert last_move(build, pretrained=True)[0] < -0.7
    assert last_move(build, min_lr=0.01, max_lr=0.01)[0] < -0.7


@pytest.mark.parametrize("build", [adlr.AdLRAdamW, adlr.AdLRMuon, ADAMW])
def test_noise_is_averaged_in_full(build):
    torch.manual_seed(0)
    weight = torch.randn(12, 12) / 4
    optimizer = build([weight])
    for _ in range(150):
        weight.grad = torch.randn_like(weight)
        optimizer.step()
    state = optimizer.state[weight]
    mean = state.get("exp_avg", state.get("momentum_buffer"))
    assert mean.std() == pytest.approx((0.15 / 1.85) ** 0.5, rel=0.25)


@pytest.mark.parametrize(("steps", "share"), [(60, 1), (300, 0.5)])
def test_a_steady_slope_halves_muons_ceiling_only_if_it_lasts(steps, share):
    def ceiling(gradient):
        torch.manual_seed(0)
        weight, slope = (torch.randn(2, 12, 12) / 4).unbind()
        optimizer = adlr.AdLRMuon([weight := weight.clone()])
        for _ in range(steps):
            weight.grad = gradient(slope)
            optimizer.step()
        size = optimizer.state_dict()["param_groups"][0]["adlr"]["numbers"]["fresh"]["size"]
        return adlr.diagnostics(optimizer)["ceiling"] / size  # which such a slope lifts

    assert ceiling(torch.clone) == pytest.approx(share * ceiling(torch.randn_like))


@pytest.mark.parametrize(("training", "frozen", "cut"), [(2, 0, True), (2, 9, False), (4, 9, True)])
def test_a_new_head_on_a_frozen_body_is_never_taken_for_a_player(training, frozen, cut):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(12, 12) / 4) for _ in range(training + frozen)]
    for index, weight in enumerate(weights):
        weight.requires_grad_(index < training)
        weight.grad = torch.randn_like(weight) if index < training else None
    optimizer = adlr.AdLRAdamW(weights)
    for _ in range(150):
        optimizer.step()
    assert ("cut its momentum" in adlr.explain(optimizer)) == cut


def after_a_chase(steps, warm_up=1):
    """The momentum and the ceiling after 200 steps on a slope that turns slowly, then noise."""
    torch.manual_seed(0)
    weight = torch.randn(40, 40) / 6
    optimizer = adlr.AdLRAdamW([weight])
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / warm_up, total_iters=warm_up)
    slope = torch.randn_like(weight)
    for step in range(200 + steps):
        slope = slope.lerp(torch.randn_like(weight), 0.01 if step < 200 else 1)
        weight.grad = slope / slope.std()
        optimizer.step()
        scheduler.step()
    kept = optimizer.state[weight]["exp_avg"].std().item()
    momentum = (1 - kept**2) / (1 + kept**2)
    assert ("cut its momentum" in adlr.explain(optimizer)) == (momentum < 0.8)
    return momentum, adlr.diagnostics(optimizer)["ceiling"]


def test_momentum_and_the_ceiling_come_back_slowly_after_a_chase():
    (soon, low), (late, high) = after_a_chase(500), after_a_chase(4_000)
    assert soon < 0.3
    assert late == pytest.approx(0.85, abs=0.02)
    assert low == pytest.approx(high / 2)


@pytest.mark.parametrize("build", [adlr.AdLRAdamW, adlr.AdLRMuon, ADAMW])
def test_it_is_cut_once_adams_bias_correction_is_over(build):
    assert last_move(build, steps=66)[0] < -0.7
    assert last_move(build, steps=71)[0] > 0.7


def test_until_momentum_can_be_cut_a_chase_keeps_adams_steps_short():
    torch.manual_seed(0)
    weight, rates = torch.randn(8, 8) / 4, []
    weight.grad = torch.ones_like(weight)
    optimizer = adlr.AdLRAdamW([weight], total_steps=500)
    for _ in range(72):
        optimizer.step()
        rates.append(adlr.current_lr(optimizer))
    assert rates[60:71] == pytest.approx([rates[70]] * 11)
    assert rates[71] > 2 * rates[70]


def test_the_slope_in_a_warm_up_is_not_remembered():
    assert after_a_chase(500, warm_up=600)[0] == pytest.approx(0.85, abs=0.02)


def test_a_wrapped_adamw_takes_the_same_steps_and_keeps_its_betas():
    _, weight, optimizer = last_move(ADAMW, noise=0.5)
    torch.testing.assert_close(weight, last_move(adlr.AdLRAdamW, noise=0.5)[1])
    assert optimizer.param_groups[0]["betas"] == (0.85, 0.99)


@pytest.mark.parametrize("how", ["late", "recorded"])
@pytest.mark.parametrize("kind", ["adamw", "muon"])
@pytest.mark.parametrize("bias", [1e-7, NO_BIAS])
def test_a_gpus_arithmetic_cuts_alike_and_skips_a_nan(kind, how, bias, compute, monkeypatch):
    """But for what is left of Adam's bias correction when the cut begins."""
    monkeypatch.setattr("adlr.rules.drift.chase.NO_BIAS", bias)
    expected = last_move(KINDS[kind], noise=0.5, weight_decay=0.1)[1]
    compute(how)
    weight = last_move(KINDS[kind], noise=0.5, spoilt=[140], weight_decay=0.1)[1]
    torch.testing.assert_close(weight, expected, rtol=1e-7, atol=bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_in_16_bits(kind, dtype, arithmetic):
    assert last_move(KINDS[kind], dtype=dtype)[0] > 0.6


def test_two_players_do_not_spiral_outwards(monkeypatch):
    def distance_from_the_equilibrium():
        torch.manual_seed(0)
        x, y = torch.randn(8, 8), torch.randn(8, 8)
        lowering, raising = adlr.AdLRAdamW([x]), adlr.AdLRAdamW([y], maximize=True)
        for _ in range(600):  # the game is the sum of x * y
            x.grad = y.clone()
            lowering.step()
            y.grad = x.clone()
            raising.step()
        return torch.stack([x, y]).std()

    assert distance_from_the_equilibrium() < 5
    monkeypatch.setattr("adlr.rules.drift.tuned.CHASE", (2, 3))
    assert distance_from_the_equilibrium() > 10
