import pytest
import torch
from harness import (
    KINDS,
    backward,
    batch,
    flat,
    held_out,
    loss_on,
    setup,
    through_file,
    trained,
    undisturbed,
)

import adlr

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_weights_find_their_rate_and_train(drift_kind, dtype):
    model, optimizer = trained(drift_kind, 500, dtype, total_steps=500)
    assert held_out(model) < 1.15 * held_out(undisturbed(drift_kind, 500, total_steps=500))
    assert adlr.diagnostics(optimizer)["skipped"] == 0


def test_steps_too_small_to_show_add_up(drift_kind):
    weight = torch.full((8, 8), 1.0, dtype=torch.bfloat16)
    optimizer = KINDS[drift_kind]([weight], total_steps=400)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=20)
    target = torch.randn(8, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    for step in range(400):
        weight.grad = weight - target
        optimizer.step()
        schedule.step()
        assert step > 0 or weight.eq(1).all()
    assert (weight - target).abs().mean() < 0.1


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("size", [0, 1e-5, 100])
def test_statistics_are_wide(kind, dtype, size):
    """The weights follow one given path, so that their own rounding does not come into it."""
    results = []
    for precision in (dtype, torch.float64):
        random = torch.Generator().manual_seed(0)
        weight = torch.zeros(60, 50, dtype=precision)
        optimizer = KINDS[kind]([weight])
        mean = torch.randn(60, 50, generator=random)
        for step in range(12):
            weight.copy_((mean * (1 - step / 32)).to(dtype))
            optimizer.state[weight].get("rounding_error", torch.ones(1)).zero_()
            weight.grad = (
                (size * (mean + torch.randn(60, 50, generator=random))).to(dtype).to(weight)
            )
            optimizer.step()
            assert weight.isfinite().all()
        results.append(adlr.diagnostics(optimizer))
    assert results[0] == pytest.approx(results[1], rel=0.02)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_weights_move_as_wide_ones_do(kind, dtype):
    """Long enough tensors to reach the vector path of the fused kernels."""
    random = torch.Generator().manual_seed(0)
    start, *grads = (0.25 * torch.randn(4, 40, 50, generator=random)).to(dtype)
    results = []
    for precision in (dtype, torch.float64):
        weight = start.to(precision, copy=True)
        optimizer = KINDS[kind]([weight], min_lr=0.25, max_lr=0.25, weight_decay=0.1)
        for grad in grads:
            weight.grad = grad.to(precision)
            optimizer.step()
        results.append(weight.double() - start)
    assert (results[0] - results[1]).norm() < 0.04 * results[1].norm()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_loading_keeps_wide_state_wide(kind, dtype):
    _, optimizer = trained(kind, 5, dtype)
    _, other = setup(kind, dtype)
    other.load_state_dict(through_file(optimizer.state_dict()))
    states = other.state_dict()["state"], optimizer.state_dict()["state"]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_autocast_trains(drift_kind):
    model, optimizer = setup(drift_kind, total_steps=400)
    for step in range(400):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_on(model, *batch(step))
        loss.backward()
        optimizer.step()
    assert held_out(model) < 0.15


def test_a_grad_scaler_changes_nothing_and_its_skips_leave_no_trace(kind):
    model, optimizer = setup(kind)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    for step in (*range(5), None, *range(5, 20)):
        optimizer.zero_grad()
        scaler.scale(
            loss_on(model, *batch(step or 0)) * (torch.inf if step is None else 1)
        ).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**9
    assert flat(model).equal(flat(trained(kind, 20)[0]))


def test_mixed_dtypes_in_one_group(kind):
    model, _ = setup(kind)
    extra = torch.ones(3, 3, dtype=torch.bfloat16)
    optimizer = KINDS[kind]([*model.parameters(), extra], min_lr=0.05)
    backward(model, 0)
    extra.grad = torch.eye(3, dtype=torch.bfloat16)
    optimizer.step()
    assert extra.diagonal().lt(1).all()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_no_step_is_lost_to_rounding(kind, dtype, arithmetic):
    """Each step is far below the weights' last place, and so is the weight decay."""
    random = torch.Generator().manual_seed(0)
    start = (1 + torch.rand(24, 24, generator=random)).to(dtype)
    grad = torch.randn(24, 24, generator=random).to(dtype)
    rate, moves = 2e-4 if kind in ("adamw", "muon", "wrapped") else 2e-5, []
    for precision in (dtype, torch.float64):
        weight = start.to(precision, copy=True)
        weight.grad = grad.to(precision)
        optimizer = KINDS[kind]([weight], min_lr=rate, max_lr=rate, weight_decay=0.5)
        for _ in range(100):
            optimizer.step()
        error = optimizer.state[weight].get("rounding_error", 0)
        moves.append(weight.double() + error - start)
        assert weight.ne(start).float().mean() > 0.5
    assert (moves[0] - moves[1]).norm() < 0.05 * moves[1].norm()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_step_inside_autocast_is_the_same_step(kind, dtype):
    model, optimizer = setup(kind)
    for step in range(12):
        backward(model, step, 1e5)
        with torch.autocast("cpu", dtype):
            optimizer.step()
    assert flat(model).equal(flat(trained(kind, 12, scale=1e5)[0]))
