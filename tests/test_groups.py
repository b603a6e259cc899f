from itertools import permutations

import pytest
import torch
from harness import KINDS, backward, flat, held_out, network, train

import adlr


def quadratic_run(kind, sizes, groups):
    random = torch.Generator().manual_seed(0)
    weights = [part.clone() for part in torch.randn(30, generator=random).double().split(sizes)]
    optimizer = KINDS[kind]([{"params": [weights[i] for i in group]} for group in groups])
    for _ in range(80):
        noise = torch.randn(30, generator=random).split(sizes)
        for weight, jitter in zip(weights, noise, strict=True):
            weight.grad = weight + jitter
        optimizer.step()
    return flat(weights), adlr.current_lr(optimizer)


@pytest.mark.parametrize("kind", ["sgd", "adamw", "paper"])
@pytest.mark.parametrize("groups", [[[0, 1, 2]], [[0], [1, 2]], [[], [2, 0], [1]]])
def test_how_the_weights_are_cut_up_does_not_matter(kind, groups):
    whole = quadratic_run(kind, [30], [[0]])
    torch.testing.assert_close(quadratic_run(kind, [4, 10, 16], groups), whole, rtol=1e-9, atol=0)


@pytest.mark.parametrize("warm_up", [False, True])
@pytest.mark.parametrize("ratios", list(permutations([1, 0.1, 0])))
def test_groups_move_in_the_ratio_of_their_lr(kind, ratios, warm_up):
    weights = [torch.ones(4, 4, dtype=torch.float64) for _ in ratios]
    groups = [{"params": [w], "lr": 1e-3 * r} for w, r in zip(weights, ratios, strict=True)]
    optimizer = KINDS[kind](groups)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, t / 20 + 1 - warm_up))
    for step in range(30):
        grad = 1 + torch.randn(4, 4, generator=torch.Generator().manual_seed(step)).double()
        for weight in weights:
            weight.grad = grad
        optimizer.step()
        schedule.step()
    fastest = weights[ratios.index(1)] - 1
    assert fastest.abs().sum() > 0
    for weight, ratio in zip(weights, ratios, strict=True):
        torch.testing.assert_close(weight - 1, ratio * fastest)


@pytest.mark.parametrize("how", ["added", "unfrozen"])
def test_a_layer_that_joins_later_trains(kind, how):
    model = network()
    model[0].requires_grad_(False)
    optimizer = KINDS[kind]((model[1:] if how == "added" else model).parameters(), lr=1e-2)
    train(model, optimizer, 150)
    loss, first = held_out(model), flat(model[0])
    model[0].requires_grad_(True)
    if how == "added":
        optimizer.add_param_group({"params": model[0].parameters()})
    train(model, optimizer, range(150, 550))
    assert (flat(model[0]) - first).abs().mean() > 0.02
    assert held_out(model) < loss


def test_a_parameter_without_a_gradient_stays_put(kind):
    model = network()
    optimizer = KINDS[kind](model.parameters(), weight_decay=0.1)
    train(model, optimizer, 10)
    before = flat(model[2])
    backward(model, 10)
    model[2].zero_grad()
    optimizer.step()
    assert flat(model[2]).equal(before)
