"""A small noisy regression, and the optimizers to run on it."""

import io
from functools import cache, partial
from unittest import mock

import torch
from torch import nn

import adlr


def wrapping(inner, **settings):
    """Builds `Adaptive` around an optimizer from the arguments that the classes take."""

    def build(params, **options):
        params = params.named_parameters() if isinstance(params, nn.Module) else params
        theirs = {
            key: options.pop(key) for key in ("lr", "weight_decay", "betas") if key in options
        }
        return adlr.Adaptive(inner(params, **settings | theirs), **options)

    return build


KINDS = {
    "sgd": adlr.AdLR,
    "adamw": adlr.AdLRAdamW,
    "muon": adlr.AdLRMuon,
    "wrapped": wrapping(torch.optim.NAdam, decoupled_weight_decay=True),
    "paper": partial(adlr.AdLR, rule="paper", gamma1=1e-4, gamma2=1e-5),
    "caffe": partial(adlr.AdLR, rule="caffe"),
}
DRIFT_KINDS = ("sgd", "adamw", "muon", "wrapped")
CLASS_KINDS = [kind for kind in KINDS if kind != "wrapped"]


def sampling(on=True):
    """Has `drift` sample even a tiny model: about 50 weights, and at least 3 of each tensor."""
    sizes = {"SMALLEST": 50, "LARGEST": 50, "FEWEST": 3} if on else {"FEWEST": 10**9}
    return mock.patch.multiple("adlr.rules.drift.sample", **sizes)


def network(seed=0, dtype=torch.float32, width=15):
    torch.manual_seed(seed)
    layers = nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 9), nn.Tanh(), nn.Linear(9, 1)
    return nn.Sequential(*layers).to(dtype)


@cache
def batch(step, size=32):
    random = torch.Generator().manual_seed(step)
    x = torch.randn(size, 6, generator=random)
    noise = 0.3 * torch.randn(size, 1, generator=random)
    return x, x[:, :1].sin() + x[:, 1:2] * x[:, 2:3].tanh() + noise


def loss_on(model, x, y):
    weight = next(model.parameters())
    error = model(x.to(weight.device, weight.dtype)) - y.to(weight.device)
    return error.square().mean()


def held_out(model):
    """About 0.9 untrained; the noise alone gives 0.09."""
    with torch.no_grad():
        return loss_on(model, *batch(10**6, 2_000)).item()


def backward(model, step, scale=1.0):
    model.zero_grad()
    loss = loss_on(model, *batch(step))
    (scale * loss).backward()
    return loss


def train(model, optimizer, steps, scheduler=None, scale=1.0):
    """Takes a count or a range of steps, and gives `current_lr` after each."""
    rates = []
    for step in range(steps) if isinstance(steps, int) else steps:
        backward(model, step, scale)
        optimizer.step()
        rates.append(adlr.current_lr(optimizer))
        if scheduler:
            scheduler.step()
    return rates


def setup(kind, dtype=torch.float32, seed=0, **options):
    model = network(seed, dtype)
    return model, KINDS[kind](model.parameters(), **options)


def trained(kind, steps, dtype=torch.float32, seed=0, scale=1.0, **options):
    model, optimizer = setup(kind, dtype, seed, **options)
    train(model, optimizer, steps, scale=scale)
    return model, optimizer


@cache
def undisturbed(kind, steps, dtype=torch.float32, **options):
    """The model that many tests compare theirs with. Never change it, or call this under a mock."""
    return trained(kind, steps, dtype, **options)[0]


def flat(model):
    weights = model.parameters() if isinstance(model, nn.Module) else model
    return torch.cat([weight.detach().reshape(-1) for weight in weights])


def through_file(content):
    file = io.BytesIO()
    torch.save(content, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same_state(a, b):
    """For two `state_dict`s, bit for bit."""
    torch.testing.assert_close(a["state"], b["state"], rtol=0, atol=0)
    assert a["param_groups"][0]["adlr"] == b["param_groups"][0]["adlr"]
