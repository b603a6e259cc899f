"""Each rule and direction against its float64 twin, after every one of 200 steps."""

import numpy as np
import pytest
import torch
from harness import KINDS, backward, batch, flat, network, train
from references import directions, rules
from references.drift import Drift

import adlr

STEPS = 200


def arrays(tensors):
    return [tensor.detach().numpy().copy() for tensor in tensors]


def follow(model, optimizer, twin, steps=STEPS, sign=lambda step: 1, scheduler=None, dead_from=999):
    for step in range(steps):
        backward(model, step, sign(step))
        model[2].weight.grad[:4] *= step < dead_from
        twin.step(arrays(weight.grad for weight in model.parameters()))
        optimizer.step()
        np.testing.assert_allclose(flat(model), rules.joined(twin.weights), rtol=1e-8, atol=1e-10)
        assert adlr.current_lr(optimizer) == pytest.approx(twin.rate, rel=1e-8)
        if scheduler:
            scheduler.step()


@pytest.mark.parametrize("product", ["cosine", "raw"])
@pytest.mark.parametrize("gammas", [(1e-2, 1e-3, 1e-2), (2e-2, 0.0, 0.5)], ids=["eq4", "eq3"])
def test_paper_with_resets(product, gammas):
    model = network(dtype=torch.float64)
    twin = rules.Paper(arrays(model.parameters()), 1e-3, 0.5, 0.01, gammas, product == "raw")
    options = dict(zip(("gamma1", "gamma2", "gamma3"), gammas, strict=True), product=product)
    optimizer = adlr.AdLR(model.parameters(), 1e-3, 0.5, 0.01, "paper", **options)
    follow(model, optimizer, twin, sign=lambda step: -1 if step % 2 and step < 20 else 1)
    assert twin.resets > 0


def test_paper_defaults_are_the_published_gammas():
    model = network(dtype=torch.float64)
    twin = rules.Paper(arrays(model.parameters()), 1e-3, 0.9, 0)
    follow(model, adlr.AdLR(model.parameters(), rule="paper"), twin)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_paper_without_gammas_is_sgd(momentum):
    ours, theirs = network(dtype=torch.float64), network(dtype=torch.float64)
    settings = {"lr": 0.01, "momentum": momentum, "weight_decay": 0.01}
    optimizer = adlr.AdLR(ours.parameters(), rule="paper", gamma1=0, gamma2=0, gamma3=0, **settings)
    sgd = torch.optim.SGD(theirs.parameters(), **settings)
    for step in range(STEPS):
        train(ours, optimizer, [step])
        backward(theirs, step)
        sgd.step()
        torch.testing.assert_close(flat(ours), flat(theirs), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("lr", [1e-5, 1e-2])
def test_caffe(lr):
    model = network(dtype=torch.float64)
    twin = rules.Caffe(arrays(model.parameters()), lr, 0.9, 0.004)
    follow(model, adlr.AdLR(model.parameters(), lr, 0.9, 0.004, "caffe"), twin)


def test_caffe_falls_back_and_keeps_its_sum():
    weight = torch.zeros(8, dtype=torch.float64)
    optimizer = adlr.AdLR([weight], 1e-5, momentum=0.0, rule="caffe")
    twin = rules.Caffe(arrays([weight]), 1e-5, 0.0, 0.0)
    for step in range(60):
        weight.grad = torch.linspace(-1, 2, 8).double() * (-1 if step < 20 and step % 2 else 1)
        twin.step(arrays([weight.grad]))
        optimizer.step()
        assert adlr.current_lr(optimizer) == pytest.approx(twin.rate, rel=1e-8)
    assert twin.fallbacks > 0
    assert twin.rate > 1e-5


def drift_twin(
    kind, model, weight_decay, total_steps, stride=1, trained=False, lr=None, shares=None
):
    def direction(weight):
        if kind == "muon" and weight.ndim > 1 and len(weight) > 1:
            return directions.Muon()
        return directions.Sgd() if kind == "sgd" else directions.Adam()

    weights = arrays(model.parameters())
    shares = shares or [1] * len(weights)
    settings = weight_decay, total_steps, stride, trained, lr or (lambda t: 1), shares
    return Drift(weights, list(map(direction, weights)), *settings)


@pytest.mark.parametrize("total_steps", [None, STEPS])
@pytest.mark.parametrize("weight_decay", [0.0, 0.02])
def test_drift(drift_class_kind, weight_decay, total_steps):
    model = network(dtype=torch.float64)
    twin = drift_twin(drift_class_kind, model, weight_decay, total_steps)
    options = {"weight_decay": weight_decay, "total_steps": total_steps}
    follow(model, KINDS[drift_class_kind](model.parameters(), **options), twin)


def test_drift_through_surges(drift_class_kind):
    """One in the warm-up, a larger one after it, and one that the second has not hidden."""
    model, surges = network(dtype=torch.float64), {12: 50, 70: 1e4, 130: 1e4}
    twin = drift_twin(drift_class_kind, model, 0.0, STEPS)
    optimizer = KINDS[drift_class_kind](model.parameters(), total_steps=STEPS)
    follow(model, optimizer, twin, sign=lambda step: surges.get(step, 1))
    assert twin.t == STEPS - 131


def test_drift_on_a_sample(drift_class_kind, sampled):
    model = network(dtype=torch.float64, width=40)
    twin = drift_twin(drift_class_kind, model, 0.0, 500, stride=len(flat(model)) // 50)
    follow(
        model, KINDS[drift_class_kind](model.parameters(), total_steps=500), twin, 500, dead_from=90
    )


@pytest.mark.parametrize(("kind", "how"), [("sgd", "at once"), ("adamw", "recorded")])
@pytest.mark.parametrize(
    ("lone", "scale", "power", "error"),
    [(True, 1, 2, 1e-5), (True, 300, 2, 3e-3), (True, 300, 1, 2e-2), (False, 300, 2, 3e-3)],
)
def test_drift_when_the_size_grows(kind, how, lone, scale, power, error, compute):
    compute(how)
    model = network(dtype=torch.float64)[: 1 if lone else -2]
    if not lone:  # outputs that are pushed either way make no head
        model.append(torch.nn.Tanh()).append(torch.nn.Linear(9, 2, dtype=torch.float64))
        model.register_forward_hook(lambda _, __, outputs: outputs.diff())
    twin, sizes = drift_twin(kind, model, 0.0, STEPS), []
    optimizer = KINDS[kind](model.parameters(), total_steps=STEPS)
    for step in range(STEPS):
        x, y = (tensor.double() for tensor in batch(step))
        model.zero_grad()
        (model(x) - scale * (y + 3)).abs().pow(power).mean().backward()
        twin.step(arrays(weight.grad for weight in model.parameters()))
        optimizer.step()
        # A recorded step cuts the momentum under what is left of Adam's bias correction.
        np.testing.assert_allclose(flat(model), rules.joined(twin.weights), atol=error)
        sizes.append(twin.size)
    assert max(sizes) > 2 * twin.least


@pytest.mark.parametrize(("power", "in_warm_up"), [(2, True), (1, False)])
def test_drift_until_a_head_leaves(drift_class_kind, power, in_warm_up):
    model = network(dtype=torch.float64)
    twin = drift_twin(drift_class_kind, model, 0.0, STEPS)
    optimizer = KINDS[drift_class_kind](model.parameters(), total_steps=STEPS)
    for x, y in map(batch, range(STEPS)):
        model.zero_grad()
        (model(x.double()) - 300 * (y + 3)).abs().pow(power).mean().backward()
        twin.step(arrays(weight.grad for weight in model.parameters()))
        optimizer.step()
        np.testing.assert_allclose(flat(model), rules.joined(twin.weights), rtol=1e-8, atol=1e-10)
        assert ("head" in adlr.explain(optimizer)) == twin.head_leaves
        if twin.head_leaves:
            break
    assert twin.head_leaves
    assert (twin.warmed < 1) == in_warm_up


SCHEDULES = {
    "warm-up": lambda t: min(1, (t + 1) / 120),
    "warm-up and decay": lambda t: min((t + 1) / 20, (STEPS - t) / (STEPS - 19)),
    "one step down": lambda t: 1 if t < 90 else 0.3,
}


@pytest.mark.parametrize(
    ("schedule", "total_steps", "trained"),
    [  # each two of these meet in every way
        ("warm-up", None, False),
        ("warm-up", STEPS, True),
        ("warm-up and decay", None, True),
        ("warm-up and decay", STEPS, False),
        ("one step down", None, False),
        ("one step down", STEPS, True),
    ],
)
def test_drift_with_a_scheduler_and_groups(drift_class_kind, schedule, total_steps, trained):
    model, lr = network(dtype=torch.float64), SCHEDULES[schedule]
    shares = [0.3, 0.3, 1, 1, 0.5, 0.5]
    twin = drift_twin(drift_class_kind, model, 0.01, total_steps, 1, trained, lr, shares)
    groups = [{"params": [w], "lr": s} for w, s in zip(model.parameters(), shares, strict=True)]
    options = {"weight_decay": 0.01, "total_steps": total_steps, "pretrained": trained}
    optimizer = KINDS[drift_class_kind](groups, **options)
    follow(model, optimizer, twin, scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lr))


@pytest.mark.parametrize("trained", [False, True])
def test_drift_when_it_is_validated(drift_class_kind, trained):
    model = network(dtype=torch.float64)
    twin = drift_twin(drift_class_kind, model, 0.0, STEPS, trained=trained)
    twin.validated = True
    options = {"total_steps": STEPS, "pretrained": trained, "keep_best": True}
    follow(model, KINDS[drift_class_kind](model.parameters(), **options), twin)
