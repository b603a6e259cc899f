"""Parameters and groups that change under the optimizer."""

import pytest
import torch
from harness import KINDS, backward, flat, network, through_file, train, trained
from torch import nn


def pull_to_one(table, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (table.weight - 1).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("shape", [(2_000, 40), (10, 40), (50, 41), (40, 50)], ids=str)
def test_a_resized_weight_gets_state_of_its_size_and_trains(kind, shape, sampled):
    torch.manual_seed(0)
    table = nn.Embedding(50, 40)
    optimizer = KINDS[kind](table.parameters(), min_lr=0.01, average=True)
    pull_to_one(table, optimizer, 26)  # the next step is not measured
    table.weight.data = torch.zeros(shape)
    pull_to_one(table, optimizer, 3)
    assert table.weight.mean() > 0
    assert optimizer.state[table.weight]["average"].shape == shape


def test_a_gradient_from_before_the_resize_is_refused(kind):
    table = nn.Embedding(5, 4)
    optimizer = KINDS[kind](table.parameters())
    pull_to_one(table, optimizer, 2)
    table.weight.data = torch.zeros(500, 4)
    with pytest.raises(ValueError, match=r"\(500, 4\) has a gradient of shape \(5, 4\)"):
        optimizer.step()


def test_state_that_is_cut_by_hand_never_reaches_a_kernel():
    model, optimizer = trained("adamw", 3)
    optimizer.state[model[0].weight]["exp_avg_sq"] = torch.zeros(2, 2)
    with pytest.raises(ValueError, match="other sizes"):
        train(model, optimizer, 1)


def test_a_new_parameter_may_take_over_extended_moments():
    """As Gaussian splatting adds points."""
    table = nn.Embedding(5, 4)
    optimizer = KINDS["adamw"](table.parameters())
    pull_to_one(table, optimizer, 3)
    state = optimizer.state.pop(table.weight)
    state |= {name: state[name].repeat(2, 1) for name in ("exp_avg", "exp_avg_sq")}
    table.weight = optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.zeros(10, 4))
    optimizer.state[table.weight] = state
    pull_to_one(table, optimizer, 1)
    assert (state["step"], state["sample"].shape[1]) == (4, 40)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_model_that_is_cast_midway_goes_on(class_kind, dtype):
    model, optimizer = trained(class_kind, 10)
    train(model.to(dtype), optimizer, range(10, 13))
    expected = flat(trained(class_kind, 13)[0])
    torch.testing.assert_close(flat(model).float(), expected, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("when", [0, 5])
@pytest.mark.parametrize(
    "change", [lambda groups: groups.pop(0), list.reverse], ids=["pop", "swap"]
)
def test_the_first_group_may_go(kind, when, change):
    model = network()
    optimizer = KINDS[kind]([{"params": []}, {"params": model.parameters()}])
    train(model, optimizer, when)
    change(optimizer.param_groups)
    train(model, optimizer, range(when, 10))
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    train(model, optimizer, range(10, 12))
    assert flat(model).equal(flat(trained(kind, 12)[0]))


def test_a_removed_parameter_stays_put_and_is_not_saved(kind):
    model, optimizer = trained(kind, 3)
    optimizer.load_state_dict(optimizer.state_dict())
    removed = optimizer.param_groups[0]["params"].pop()
    before = removed.clone()
    backward(model, 3)
    optimizer.step()
    assert removed.equal(before)
    assert len(optimizer.state_dict()["state"]) == 5


@pytest.mark.parametrize("order", ["load, resize", "resize, save"])
def test_a_resize_beside_a_checkpoint(kind, order):
    table = nn.Embedding(5, 4)
    optimizer = KINDS[kind](table.parameters())
    pull_to_one(table, optimizer, 2)
    for action in order.split(", "):
        if action == "resize":
            table.weight.data = torch.zeros(9, 4)
        else:
            optimizer.load_state_dict(through_file(optimizer.state_dict()))
    pull_to_one(table, optimizer, 3)
    assert table.weight.min() > 0
