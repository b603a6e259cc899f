"""The last layers of a regression, which grow toward large targets while the rest does not."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import KINDS, batch, flat, network, through_file, train, trained, wrapping
from torch import nn
from torch.nn.utils import clip_grad_norm_

import adlr
from adlr.rules.drift import heads

DECAYING = [adlr.AdLRAdamW, adlr.AdLRMuon, wrapping(torch.optim.AdamW), KINDS["wrapped"]]


def fit(model, optimizer, steps, loss=F.mse_loss, scale=1e4):
    """Gives the squared error in units of `scale`: 9.9 at the start, and 0.9 for the mean."""
    dtype = next(model.parameters()).dtype
    for x, y in map(batch, steps):
        optimizer.zero_grad()
        loss(model(x.to(dtype)), scale * (y.to(dtype) + 3)).backward()
        optimizer.step()
    x, y = (tensor.to(dtype) for tensor in batch(10**6, 2_000))
    return F.mse_loss(model(x) / scale, y + 3)


def wider_network(activation):
    torch.manual_seed(0)
    hidden = nn.Linear(6, 64), activation(), nn.Linear(64, 64), activation()
    return nn.Sequential(*hidden, nn.Linear(64, 1))


def numbers(optimizer):
    return optimizer.state_dict()["param_groups"][0]["adlr"]["numbers"]


def found(model, loss):
    loss.backward()
    names, weights = zip(*model.named_parameters(), strict=True)
    return [names[place] for place in heads.find([heads.examine(w, w.grad) for w in weights])]


@pytest.mark.parametrize(
    ("outputs", "loss", "expected"),
    [
        (1, torch.mean, ["2.weight"]),
        (7, lambda outputs: (outputs - 100).square().mean(), ["2.weight"]),
        (40, lambda outputs: (outputs - 100).abs().mean(), ["2.weight"]),
        (40, lambda outputs: (outputs - torch.randn_like(outputs)).square().mean(), []),
        (2, lambda logits: F.cross_entropy(logits, torch.zeros(32).long()), []),
    ],
    ids=["one output", "far targets", "as wide as the rest", "noise", "softmax"],
)
def test_a_head_is_a_layer_whose_outputs_are_all_pushed_one_way(outputs, loss, expected):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 40), nn.LayerNorm(40), nn.Linear(40, outputs))
    assert found(model, loss(model(batch(0)[0]))) == expected


@pytest.mark.parametrize(("outputs", "bias"), [(1, True), (1, False), (3, True)])
def test_a_table_of_one_row_is_no_head(outputs, bias):
    model = nn.Sequential(nn.Embedding(1, 8), nn.Linear(8, outputs, bias))
    labels = torch.zeros(4).long()
    loss = F.cross_entropy(model(labels), labels)
    assert found(model, loss) == ["1.weight"] * (outputs == 1)


def test_further_heads_share_a_part_and_one_with_nothing_to_follow_stays():
    parts = heads.split_off(["trained"] * 5 + ["fresh"], [1, 2, 3, 4, 5])
    assert parts == ["trained", *[f"trained head {n}" for n in (1, 2, 3, 3)], "fresh"]


def test_a_head_that_is_near_its_targets_changes_nothing(drift_kind, monkeypatch):
    model, optimizer = trained(drift_kind, 40)
    monkeypatch.setattr(heads, "find", lambda _: [])
    plain_model, plain = trained(drift_kind, 40)
    assert flat(model).equal(flat(plain_model))
    assert adlr.explain(optimizer) == adlr.explain(plain)


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss])
@pytest.mark.parametrize("pretrained", [False, True])
def test_units_that_can_saturate_learn_more_than_the_mean(loss, pretrained):
    model = network()
    optimizer = adlr.AdLRAdamW(model, total_steps=400, pretrained=pretrained)
    assert fit(model, optimizer, range(400), loss) < 0.6
    assert "head with far to go (1 tensor)" in adlr.explain(optimizer)


@pytest.mark.parametrize("inner", [torch.optim.RAdam, torch.optim.RMSprop])
def test_they_do_so_around_an_optimizer_of_unknown_step_size(inner):
    model = wider_network(nn.Tanh)
    assert fit(model, wrapping(inner)(model, total_steps=400), range(400)) < 0.7


def test_targets_that_jump_late_are_reached():
    model = network()
    optimizer = adlr.AdLRAdamW(model, total_steps=600)
    fit(model, optimizer, range(300), F.l1_loss, scale=0.3)
    assert fit(model, optimizer, range(300, 600), F.l1_loss, scale=1e3) < 0.9


def test_a_head_leaves_though_small_batches_hide_how_straight_it_goes():
    optimizer = adlr.AdLRAdamW(model := wider_network(nn.Tanh), total_steps=600)
    for x, y in (batch(step, 8) for step in range(600)):
        optimizer.zero_grad()
        F.l1_loss(model(x), 1e3 * y).backward()
        optimizer.step()
    x, y = batch(10**6, 2_000)
    assert F.mse_loss(model(x) / 1e3, y) < 0.55 * y.var()


def test_a_head_that_leaves_late_in_a_short_run_still_arrives():
    model = network()
    optimizer = adlr.AdLRAdamW(model, total_steps=100)
    assert fit(model, optimizer, range(100), F.l1_loss, scale=1e6) < 1.2


@pytest.mark.parametrize("build", DECAYING)
def test_weight_decay_does_not_keep_a_head_from_its_targets(build):
    model = network()
    assert fit(model, build(model, total_steps=300, weight_decay=0.1), range(300)) < 1


@pytest.mark.parametrize("build", DECAYING[:3])
def test_clipping_does_not_stall_a_head_whose_share_of_the_gradient_shrinks_as_it_grows(build):
    model = wider_network(nn.ReLU)
    optimizer = build(model, total_steps=200)
    optimizer.register_step_pre_hook(lambda *_: clip_grad_norm_(model.parameters(), 1.0) and None)
    assert fit(model, optimizer, range(200), scale=1e5) < 0.9


def test_a_fixed_rate_gives_adamw_though_a_head_has_left():
    ours, theirs = network(dtype=torch.float64), network(dtype=torch.float64)
    settings = {"weight_decay": 0.1, "betas": (0.9, 0.99), "eps": 1e-8}
    optimizer = adlr.AdLRAdamW(ours, min_lr=0.01, max_lr=0.01, **settings)
    fit(ours, optimizer, range(30))
    fit(theirs, torch.optim.AdamW(theirs.parameters(), 0.01, **settings), range(30))
    assert "head" in adlr.explain(optimizer)
    torch.testing.assert_close(flat(ours), flat(theirs))


def test_a_head_moves_if_the_rate_is_held_just_as_it_leaves():
    model = network()
    optimizer = adlr.AdLRAdamW(model)
    for step in range(30):
        fit(model, optimizer, [step])
        adlr.set_adapting(optimizer, "head" not in adlr.explain(optimizer))
    assert numbers(optimizer)["fresh head 1"]["age"] == 1
    assert numbers(optimizer)["fresh head 1"]["rate"] > 0


@pytest.mark.parametrize("actions", [1, 2, 12])
def test_a_value_network_with_far_to_go_does_not_lift_the_rate_of_a_policy_beside_it(actions):
    value, policy = network(), nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, actions))
    optimizer = adlr.AdLRAdamW([*value.parameters(), *policy.parameters()], total_steps=200)

    def loss(values, returns):
        return F.mse_loss(values, returns) + policy(torch.randn(32, 6)).square().mean()

    assert fit(value, optimizer, range(200), loss) < 0.9
    assert flat(policy).abs().max() < 1
    assert numbers(optimizer)["fresh"]["size"] == numbers(optimizer)["fresh"]["least_size"]


def test_a_head_that_arrives_with_little_growth_comes_back_and_can_leave_again():
    model = network()
    optimizer = adlr.AdLRAdamW(model, total_steps=400)
    fit(model, optimizer, range(90), F.l1_loss, scale=1.5)
    assert numbers(optimizer)["fresh head 1"]["age"] > 0
    assert "head" not in adlr.explain(optimizer)
    assert fit(model, optimizer, range(90, 400), F.l1_loss, scale=1e3) < 1.5


@pytest.mark.parametrize("how", ["late", "recorded"])
def test_a_head_leaves_alike_however_the_sums_are_read(how, compute):
    def last_weights():
        model = network(dtype=torch.float64)
        fit(model, adlr.AdLRAdamW(model, total_steps=60, weight_decay=0.1), range(40))
        return flat(model)

    expected = last_weights()
    compute(how)
    torch.testing.assert_close(last_weights(), expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("pause", [3, 20])
def test_a_run_with_a_head_resumes_exactly(pause):
    def last_weights(pause):
        build = partial(adlr.AdLRAdamW, model := network(), total_steps=60)
        fit(model, optimizer := build(), range(pause))
        (resumed := build()).load_state_dict(through_file(optimizer.state_dict()))
        fit(model, resumed, range(pause, 30))
        return flat(model)

    assert last_weights(pause).equal(last_weights(30))


def test_a_head_that_has_grown_keeps_its_rate_when_a_layer_is_unfrozen():
    model = network()
    model[0].requires_grad_(False)
    fit(model, optimizer := adlr.AdLRAdamW(model), range(40))
    before = numbers(optimizer)["fresh head 1"]["rate"]
    model.requires_grad_()
    fit(model, optimizer, range(40, 42))
    assert numbers(optimizer)["fresh head 1"]["rate"] > before / 4 > 1


@pytest.mark.parametrize("frozen_at", [60, 61, 62])
def test_the_rest_is_still_measured_once_a_head_is_frozen(frozen_at):
    fit(model := network(), optimizer := adlr.AdLRAdamW(model, total_steps=100), range(frozen_at))
    model[-1].requires_grad_(False)
    fit(model, optimizer, range(frozen_at, 80))
    assert numbers(optimizer)["fresh"]["measured_at"] > 75


@pytest.mark.parametrize("one_head", [0.0, 1.0])
def test_a_state_from_before_heads_had_parts_goes_on(one_head):
    model, optimizer = trained("adamw", 20)
    saved = through_file(optimizer.state_dict())
    shared = saved["param_groups"][0]["adlr"]
    for by_part in (shared["numbers"], shared["tensors"], shared["top_share"]):
        for head in heads.LEADERS:
            del by_part[head]
    saved["state"][4]["part"].zero_()
    shared["tensors"]["fresh"], shared["numbers"]["fresh"]["one_head"] = 6, one_head
    del shared["numbers"]["fresh"]["has_heads"]
    optimizer.load_state_dict(saved)
    train(model, optimizer, range(20, 30))
    assert flat(model).equal(flat(trained("adamw", 30)[0]))
    assert numbers(optimizer)["fresh"]["has_heads"] == 1 - one_head


def test_a_state_that_noted_which_heads_are_apart_goes_on_exactly():
    def last_weights(age):
        optimizer = adlr.AdLRAdamW(model := network(), total_steps=60)
        fit(model, optimizer, range(20))
        saved = through_file(optimizer.state_dict())
        age(saved["param_groups"][0]["adlr"]["numbers"]["fresh head 1"])
        optimizer.load_state_dict(saved)
        fit(model, optimizer, range(20, 30))
        return flat(model)

    def as_it_was_saved(head):
        del head["straight_steps"], head["early_signal"], head["may_leap"], head["leap"]
        head["apart"] = 1.0

    assert last_weights(as_it_was_saved).equal(last_weights(lambda _: None))
