"""Missing, zero and non-finite gradients, closures, and what `step` leaves alone."""

import pickle
import weakref
from copy import deepcopy
from functools import partial

import pytest
import torch
from harness import (
    KINDS,
    assert_same_state,
    backward,
    batch,
    flat,
    loss_on,
    network,
    setup,
    train,
    trained,
)

import adlr


@pytest.mark.usefixtures("arithmetic")
@pytest.mark.parametrize(("bad", "when"), [(torch.nan, 0), (-torch.inf, 1), (torch.inf, 7)])
def test_a_non_finite_gradient_skips_the_step_whole(kind, bad, when):
    options = {"weight_decay": 0.1, "total_steps": 20, "average": True}
    model, optimizer = trained(kind, when, **options)
    backward(model, 99)
    model[2].weight.grad[3, 5] = bad
    optimizer.step()
    train(model, optimizer, range(when, 12))
    clean, clean_optimizer = trained(kind, 12, **options)
    assert flat(model).equal(flat(clean))
    assert adlr.diagnostics(optimizer) == adlr.diagnostics(clean_optimizer) | {"skipped": 1}


def test_a_non_finite_gradient_is_caught_outside_the_sample(drift_kind, sampled):
    model, optimizer = trained(drift_kind, 100)
    before = flat(model)
    for _ in range(3):
        backward(model, 0)
        model[2].weight.grad[0, 1] = torch.nan
        optimizer.step()
    assert flat(model).equal(before)
    assert adlr.diagnostics(optimizer)["skipped"] == 3


@pytest.mark.parametrize("when", [0, 7])
@pytest.mark.parametrize("set_to_none", [True, False], ids=["missing", "zero"])
def test_a_step_without_gradients_changes_nothing(kind, when, set_to_none):
    model, optimizer = trained(kind, when, weight_decay=0.1)
    backward(model, 0)
    optimizer.zero_grad(set_to_none)
    optimizer.step()
    train(model, optimizer, range(when, 12))
    clean, clean_optimizer = trained(kind, 12, weight_decay=0.1)
    assert flat(model).equal(flat(clean))
    assert_same_state(optimizer.state_dict(), clean_optimizer.state_dict())


@pytest.mark.parametrize("how", ["late", "recorded"])
def test_a_gpus_arithmetic_equals_the_cpus(kind, how, compute, monkeypatch):
    if (kind, how) == ("adamw", "recorded"):  # which differs by what is left of that bias
        monkeypatch.setattr("adlr.rules.drift.chase.NO_BIAS", 1e-7)
    options = {"dtype": torch.float64, "weight_decay": 0.1, "total_steps": 120}
    expected = trained(kind, 120, **options)[0]
    compute(how)
    torch.testing.assert_close(flat(trained(kind, 120, **options)[0]), flat(expected))


@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_gradients_are_neither_changed_nor_aliased(kind, weight_decay):
    model, optimizer = setup(kind, weight_decay=weight_decay)
    for step in range(12):
        optimizer.zero_grad(set_to_none=False)
        loss_on(model, *batch(step)).backward()
        grads = [weight.grad for weight in model.parameters()]
        before = flat(grads)
        optimizer.step()
        assert flat(grads).equal(before)
    assert flat(model).equal(flat(trained(kind, 12, weight_decay=weight_decay)[0]))


def test_a_closure_is_called_once_and_first_with_gradients_on(kind):
    model, optimizer = setup(kind)
    losses = []

    def closure():
        losses.append(backward(model, len(losses)))
        return losses[-1]

    for step in range(8):
        with torch.no_grad():
            assert optimizer.step(closure) is losses[step]
    assert len(losses) == 8
    assert flat(model).equal(flat(trained(kind, 8)[0]))


def test_lr_is_never_written(kind):
    _, optimizer = trained(kind, 20, total_steps=30, lr=0.002)
    assert optimizer.param_groups[0]["lr"] == 0.002


def test_the_reported_rate_is_the_applied_one(class_kind):
    """With no momentum, each direction's move shows its rate."""
    options = {"betas": (0.0, 0.0)} if class_kind in ("adamw", "muon") else {"momentum": 0.0}
    model, optimizer = setup(class_kind, torch.float64, total_steps=40, **options)
    lags = class_kind in ("paper", "caffe")
    assert adlr.current_lr(optimizer) == (1e-3 if lags else 0.0)
    for step in range(40):
        backward(model, step)
        bias = model[0].bias
        before, announced = deepcopy(bias.detach()), adlr.current_lr(optimizer)
        optimizer.step()
        rate = announced if lags else adlr.current_lr(optimizer)
        unit = bias.grad.sign() if "betas" in options else bias.grad
        assert type(rate) is float
        torch.testing.assert_close(before - bias.detach(), rate * unit, rtol=1e-5, atol=1e-14)


@pytest.mark.parametrize("how", ["at once", "late"])  # test_compile.py has a recorded step's error
@pytest.mark.parametrize(
    ("given", "name"),
    [
        (lambda model: model, "2.weight"),
        (lambda model: model.named_parameters(), "2.weight"),
        (lambda model: model.parameters(), r"parameter 2 of group 0 \(shape \(9, 15\)\)"),
    ],
)
def test_gradients_that_stay_non_finite_raise_and_lose_nothing(kind, given, name, how, compute):
    compute(how)
    model = network()
    optimizer = KINDS[kind](given(model))
    train(model, optimizer, 3)
    before = flat(model)
    model[2].weight.grad[0, 0] = torch.nan
    with pytest.raises(RuntimeError, match=f"in a row .* that of {name}"):
        [optimizer.step() for _ in range(100)]
    assert flat(model).equal(before)
    train(model, optimizer, [3])
    assert not flat(model).equal(before)


@pytest.mark.parametrize("inner", [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9)])
@pytest.mark.parametrize("when", [0, 7])
def test_a_fused_optimizer_is_told_to_skip_on_the_device(inner, when, compute):
    def run(spoilt):
        model = network()
        optimizer = adlr.Adaptive(
            inner([{"params": x.parameters()} for x in model[::2]], fused=True)
        )
        for step in range(12):
            if step == spoilt:
                backward(model, step, torch.nan)
                optimizer.step()
            backward(model, step)
            if step < 7:  # so that the skipped step is this layer's first
                model[0].zero_grad()
            optimizer.step()
        return flat(model), adlr.diagnostics(optimizer)["skipped"]

    clean, _ = run(None)
    compute("late")
    torch.testing.assert_close(run(when), (clean, 1))


@pytest.mark.parametrize("copy", [deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_does_not_miss_sums_that_are_on_their_way(class_kind, copy, compute):
    compute("late")
    model, optimizer = trained(class_kind, 5)
    backward(model, 5)
    optimizer.step()
    twin, other = copy((model, optimizer))
    assert train(twin, other, range(6, 9)) == train(model, optimizer, range(6, 9))


def test_only_a_capturable_step_is_captured(class_kind, compute, monkeypatch):
    trained_eagerly, _ = trained(class_kind, 4)
    compute("late")
    (model, optimizer), (_, refused) = (trained(class_kind, 3, capturable=c) for c in (1, 0))
    monkeypatch.setattr("adlr.state.keeper.is_capturing", lambda: True)
    train(model, optimizer, [3])
    with pytest.raises(RuntimeError, match="capturable=True"):
        refused.step()
    torch.testing.assert_close(flat(model), flat(trained_eagerly))


def test_an_optimizer_holds_no_gradient_and_is_freed_at_once(class_kind, arithmetic):
    model, optimizer = trained(class_kind, 3)
    optimizer.step()
    held = [weakref.ref(model[0].weight.grad), weakref.ref(optimizer)]
    optimizer.zero_grad()
    assert held[0]() is None
    del optimizer
    assert held[1]() is None


def test_skips_with_good_steps_between_them_raise_nothing(kind):
    model, optimizer = setup(kind)
    for step in range(100):
        backward(model, step, 1.0 if step % 10 == 0 else torch.nan)
        optimizer.step()
    assert adlr.diagnostics(optimizer)["skipped"] == 90
