"""Regressions and linear probes, whose initial weights say little of how far they must go."""

import math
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


def fit(model, optimizer, x, y, steps, loss=F.mse_loss, clip=math.inf):
    rates = []
    for step in steps:
        rows = slice(step % 10, None, 10)
        optimizer.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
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


@pytest.mark.parametrize("hidden", [{"loss": F.l1_loss}, {"clip": 1.0}], ids=["l1", "clipped"])
@pytest.mark.parametrize(
    ("network", "build"),
    [
        (mlp, adlr.AdLRAdamW),
        (lambda: nn.Linear(12, 1), wrapping(torch.optim.RMSprop)),
        (lambda: nn.Sequential(nn.ConstantPad1d((0, 1), 1), nn.Linear(13, 1, False)), adlr.AdLR),
    ],
    ids=["mlp", "wrapped", "no bias"],
)
def test_large_targets_are_reached_though_the_gradient_does_not_show_them(network, build, hidden):
    _, x, y = regression(1e4)
    model = network()
    fit(model, build(model.parameters(), total_steps=600), x, y, range(600), **hidden)
    assert F.mse_loss(model(x), y) < 1.5 * 1e4**2


@pytest.mark.parametrize(
    ("mean", "loss", "left"), [(0, F.mse_loss, 0.1), (0.7, F.mse_loss, 0.2), (0, F.l1_loss, 0.1)]
)
def test_large_targets_are_reached_with_far_more_inputs_than_rows_in_a_batch(mean, loss, left):
    torch.manual_seed(0)
    layer, truth = nn.Linear(500, 1), 30 * torch.randn(500)
    optimizer = adlr.AdLRAdamW(layer, total_steps=800)
    for x in torch.randn(800, 12, 500) + mean:
        optimizer.zero_grad()
        loss(layer(x)[:, 0], x @ truth).backward()
        optimizer.step()
    assert (layer.weight - truth).norm() < left * truth.norm()


@pytest.mark.parametrize(
    ("build", "inputs", "rows", "steps"),
    [
        (adlr.AdLRAdamW, 100, 16, 200),
        (adlr.AdLRAdamW, 10, 16, 100),
        (adlr.AdLRAdamW, 3, 2, 200),
        (adlr.AdLR, 100, 16, 200),
        (wrapping(torch.optim.NAdam), 100, 16, 200),
    ],
)
def test_a_short_noisy_run_reaches_large_targets_under_l1(build, inputs, rows, steps):
    torch.manual_seed(0)
    layer, truth = nn.Linear(inputs, 1), 300 * torch.randn(inputs)
    optimizer = build(layer.parameters(), total_steps=steps)
    for x in torch.randn(steps, rows, inputs):
        optimizer.zero_grad()
        F.l1_loss(layer(x)[:, 0], x @ truth).backward()
        optimizer.step()
    assert (layer.weight - truth).norm() < 0.2 * truth.norm()


@pytest.mark.parametrize("seed", range(2))
def test_large_targets_are_reached_though_the_inputs_mean_hides_the_slope(seed):
    torch.manual_seed(seed)
    layer, truth = nn.Linear(1_000, 1), 30 * torch.randn(1_000)
    truth -= truth.mean()
    optimizer = adlr.AdLRAdamW(layer, total_steps=1_000)
    for x in torch.randn(1_000, 16, 1_000) + 0.7:
        optimizer.zero_grad()
        F.l1_loss(layer(x)[:, 0], x @ truth).backward()
        optimizer.step()
    assert (layer.weight - truth).norm() < 0.5 * truth.norm()


def test_a_line_is_fitted_in_a_hundred_steps_on_all_its_points():
    torch.manual_seed(1)
    layer, x = nn.Linear(1, 1), torch.randn(200, 1).repeat_interleave(10, 0)
    fit(layer, adlr.auto(layer, total_steps=100), x, 3 * x + 2, range(100))
    assert flat(layer).tolist() == pytest.approx([3, 2], abs=0.05)


def fresh_numbers(optimizer):
    return optimizer.state_dict()["param_groups"][0]["adlr"]["numbers"]["fresh"]


def growth(optimizer):
    numbers = fresh_numbers(optimizer)
    return numbers["size"] / numbers["least_size"]


def test_players_that_go_round_do_not_grow():
    torch.manual_seed(0)
    a, b = (nn.Parameter(torch.randn(8, 8) / 5) for _ in range(2))
    players = {sign: adlr.AdLRAdamW([w], total_steps=1_000) for sign, w in ((1, a), (-1, b))}
    for _ in range(300):
        for sign, optimizer in players.items():
            optimizer.zero_grad()
            (sign * a * b).sum().backward()
            optimizer.step()
    assert [growth(optimizer) for optimizer in players.values()] == [1, 1]


def test_a_probe_that_memorises_neither_leaps_nor_grows_on_its_signal(monkeypatch):
    def last_weights():
        torch.manual_seed(0)
        layer, y = nn.Linear(600, 5), torch.randint(5, (400,))
        x = (torch.randn(400, 600) + torch.randn(5, 600)[y] / 10) / 4
        optimizer = adlr.AdLRAdamW(layer, total_steps=300)
        fit(layer, optimizer, x, y, range(300), F.cross_entropy, clip=1e-3)  # which hides the fit
        assert layer(x).argmax(1).equal(y)
        return flat(layer)

    expected = last_weights()
    monkeypatch.setattr("adlr.rules.drift.far._signal_builds", lambda _: False)
    monkeypatch.setattr("adlr.rules.drift.steepness.is_even", lambda *_: False)
    assert last_weights().equal(expected)


def test_a_slope_that_vanishes_is_not_followed():
    torch.manual_seed(0)
    model, x = mlp(), torch.randn(400, 12)
    optimizer = adlr.AdLRAdamW(model, total_steps=300)
    fit(model, optimizer, x, torch.ones(400, 1), range(300), F.binary_cross_entropy_with_logits)
    assert growth(optimizer) == 1
    assert "head" not in adlr.explain(optimizer)


@pytest.mark.parametrize("lone", [True, False])
def test_weight_decay_never_erases_weights_that_have_far_to_go(lone):
    layer, x, y = regression(1e5)
    model = layer if lone else nn.Sequential(*mlp()[:-1], nn.Linear(32, 2))
    y = y if lone else torch.cat([y, -y], 1)
    optimizer = adlr.AdLRAdamW(model, weight_decay=0.1, total_steps=400)
    assert 0.1 * max(fit(model, optimizer, x, y, range(400))) <= 1.001 / 50


@pytest.mark.parametrize(("pause", "loss"), [(5, F.mse_loss), (20, F.l1_loss), (95, F.l1_loss)])
def test_growth_resumes_exactly(pause, loss):
    def last_weights(pause):
        layer, x, y = regression(100)
        fit(layer, optimizer := adlr.AdLRAdamW(layer), x, y, range(pause), loss)
        (resumed := adlr.AdLRAdamW(layer)).load_state_dict(through_file(optimizer.state_dict()))
        fit(layer, resumed, x, y, range(pause, 130), loss)
        return flat(layer)

    assert last_weights(pause).equal(last_weights(130))


@pytest.mark.parametrize(("steepening", "leaps"), [(1.0, True), (1.2, False)])
def test_a_layer_leaps_on_an_even_slope_but_not_on_one_that_a_critic_steepens(steepening, leaps):
    torch.manual_seed(0)
    optimizer = adlr.AdLRAdamW(layer := nn.Linear(20, 3))
    for step in range(30):
        for weight in layer.parameters():
            weight.grad = torch.full_like(weight, 0.01 * steepening**step)
        optimizer.step()
    assert ("leaping" in adlr.explain(optimizer)) == leaps
    assert (growth(optimizer) > 4) == leaps


def test_leaps_arrive_with_a_gpus_arithmetic(arithmetic):
    layer, x, y = regression(1e4)
    fit(layer, adlr.AdLRAdamW(layer, total_steps=100), x, y, range(100), F.l1_loss)
    assert F.mse_loss(layer(x), y) < 1.5 * 1e4**2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("outputs", [2, 1_000])
@pytest.mark.parametrize(("loss", "leaps"), [(F.cross_entropy, False), (F.l1_loss, True)])
def test_a_softmax_is_told_from_a_regression(dtype, outputs, loss, leaps):
    torch.manual_seed(0)
    optimizer = adlr.AdLRAdamW(layer := nn.Linear(12, outputs, dtype=dtype))
    y = F.one_hot(torch.randint(outputs, (16,)), outputs).to(dtype)
    loss(layer(torch.randn(16, 12, dtype=dtype)), y).backward()
    optimizer.step()
    assert fresh_numbers(optimizer)["may_leap"] == leaps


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
def test_the_search_alone_lifts_the_rate_only_so_far_and_a_critics_not_at_all(
    kind, outputs, growth, monkeypatch
):
    def rate():
        torch.manual_seed(0)
        return rate_on_a_steady_slope(kind, list(nn.Linear(20, outputs).parameters()))

    monkeypatch.setattr("adlr.rules.drift.steepness.is_even", lambda *_: False)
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
        return fresh_numbers(optimizer)["relative_ceiling"]

    assert ceiling() == 0.4
    body.requires_grad_()
    assert ceiling() <= 1.01 * 30 / 300


def test_a_layer_that_travels_alone_among_many_idle_weights_arrives():
    _, x, y = regression(100)
    y = torch.cat([y, -y], 1)  # or the last layer would be a head
    model = nn.Sequential(*mlp()[:-1], nn.Linear(32, 2))
    idle = nn.Parameter(torch.randn(600, 600) / 40)
    model.register_forward_hook(lambda _, x, output: output + 0 * idle[0, 0])
    optimizer = adlr.AdLRAdamW([*model.parameters(), idle], total_steps=400)
    fit(model, optimizer, x, y, range(400), F.l1_loss)
    assert F.mse_loss(model(x), y) < 1.5 * 100**2


def test_a_slope_with_no_end_overflows_nothing():
    weight = torch.randn(4, 5)
    weight.grad = torch.ones_like(weight)
    optimizer = adlr.AdLRAdamW([weight])
    for _ in range(1_000):
        optimizer.step()
    assert 1e9 < weight.abs().max() < 1e12


@pytest.mark.parametrize("seed", range(2))
def test_noise_does_not_lift_the_rate_until_a_regression_ends_worse_than_it_began(seed):
    torch.manual_seed(seed)
    layer, truth = nn.Linear(1_000, 1), 30 * torch.randn(1_000)
    optimizer = adlr.AdLRAdamW(layer, total_steps=600)
    for x in torch.randn(600, 4, 1_000):
        optimizer.zero_grad()
        F.mse_loss(layer(x)[:, 0], x @ truth).backward()
        optimizer.step()
    assert (layer.weight - truth).norm() < 0.8 * truth.norm()  # a tuned rate leaves 0.4


@pytest.mark.parametrize("seed", range(2))
def test_a_sigmoids_clipped_errors_are_not_taken_for_a_slope_that_goes_on(seed):
    torch.manual_seed(seed)
    layer, y = nn.Linear(1_000, 1), torch.randint(2, (4_000, 1)).float()
    x = torch.randn(4_000, 1_000) + (y - 0.5) * torch.randn(1_000) / 8
    optimizer = adlr.AdLRAdamW(layer, total_steps=600)
    for rows in torch.randint(2_000, (600, 1)):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(layer(x[rows]), y[rows]).backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        optimizer.step()
    assert F.binary_cross_entropy_with_logits(layer(x[2_000:]), y[2_000:]) < 0.4  # from 0.7


@pytest.mark.parametrize("rows", [2, 16])
def test_a_clipped_regression_that_has_been_fitted_follows_targets_that_jump(rows):
    torch.manual_seed(0)
    layer, truth = nn.Linear(10, 1), torch.randn(10, 1) / 3
    optimizer = adlr.AdLRAdamW(layer, total_steps=700)
    for step, x in enumerate(torch.randn(700, rows, 10)):
        optimizer.zero_grad()
        y = x @ truth + torch.randn(rows, 1) / 10
        F.mse_loss(layer(x), y * (1 if step < 300 else 1_000)).backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        optimizer.step()
    assert (layer.weight.T / 1_000 - truth).norm() < 0.2 * truth.norm()


def test_a_state_saved_without_the_least_early_gradient_still_sees_one_vanish():
    layer, x, y = regression(100)
    fit(layer, optimizer := adlr.AdLRAdamW(layer), x, y, range(10), F.l1_loss)
    saved = through_file(optimizer.state_dict())
    del saved["param_groups"][0]["adlr"]["numbers"]["fresh"]["least_steepness"]
    optimizer.load_state_dict(saved)
    fit(layer, optimizer, x, y, range(10, 12), F.l1_loss, clip=1e-3)
    assert fresh_numbers(optimizer)["vanished_at"] == 11
