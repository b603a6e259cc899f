"""The cases that torch ships for its own SGD, AdamW and Muon, put to our three classes."""

import inspect
from copy import deepcopy

import pytest
import torch
from harness import flat
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import adlr
from adlr.options import KERNEL_CHOICES

TWINS = {
    torch.optim.SGD: adlr.AdLR,
    torch.optim.AdamW: adlr.AdLRAdamW,
    torch.optim.Muon: adlr.AdLRMuon,
}
INFOS = {TWINS[info.optim_cls]: info for info in optim_db if info.optim_cls in TWINS}
OURS_ACCEPT = ("only support 2D parameters", "both floats or both Tensors", "foreach")


def case(ours, given, *values):
    lacking = given.kwargs.keys() - {*inspect.signature(ours).parameters, *KERNEL_CHOICES}
    reason = f"adlr has no {min(lacking)}" if lacking else "adlr accepts this"
    accepted = any(words in given.desc for words in OURS_ACCEPT)
    skip = pytest.mark.skipif(bool(lacking) or accepted, reason=reason)
    return pytest.param(ours, *values, id=f"{ours.name}: {given.desc}", marks=skip)


SETTINGS = [
    case(ours, given, given.kwargs)
    for ours, info in INFOS.items()
    for given in info.optim_inputs_func(device="cpu")
]
ERRORS = [
    case(ours, error.optimizer_error_input, error)
    for ours, info in INFOS.items()
    for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
]
SCHEDULERS = [(ours, makers) for ours, info in INFOS.items() for makers in info.scheduler_inputs]


def descend(weight, optimizer, steps, schedulers=()):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (weight @ torch.linspace(1, 2, 5) - 1).square().sum()
        loss.backward()
        optimizer.step()
        for scheduler in schedulers:
            plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
            scheduler.step(*[loss.item()] * plateau)
    return loss.item()


def start():
    return torch.randn(10, 5, generator=torch.Generator().manual_seed(0)).requires_grad_()


@pytest.mark.parametrize(("ours", "settings"), SETTINGS)
def test_the_loss_falls_and_the_state_round_trips(ours, settings):
    weight = start()
    optimizer = ours([weight], **settings)
    fall = descend(weight, optimizer, 1) - descend(weight, optimizer, 20)
    assert fall < 0 if settings.get("maximize") else fall > 0
    copy = deepcopy(weight)
    other = ours([copy])
    other.load_state_dict(optimizer.state_dict())
    assert descend(copy, other, 5) == descend(weight, optimizer, 5)


@pytest.mark.parametrize(("ours", "settings"), SETTINGS)
def test_a_pinned_rate_gives_torchs_own_steps(ours, settings, torchs_iteration):
    theirs = INFOS[ours].optim_cls
    ours_weight, their_weight = start(), start()
    extra = {"adjust_lr_fn": "match_rms_adamw"} if ours is adlr.AdLRMuon else {}
    reference = theirs([their_weight], **settings, **extra)
    shared = reference.defaults.keys() & inspect.signature(ours).parameters.keys()
    rate = float(reference.defaults["lr"])
    pinned = {key: reference.defaults[key] for key in shared} | {"min_lr": rate, "max_lr": rate}
    descend(ours_weight, ours([ours_weight], **pinned), 10)
    descend(their_weight, reference, 10)
    moved = flat([their_weight - start()]).norm()
    tolerance = 0.2 if extra else 1e-4  # torch's bfloat16 lifts rounding noise in a rank-1 matrix
    assert flat([ours_weight - their_weight]).norm() < tolerance * moved


@pytest.mark.parametrize(("ours", "error"), ERRORS)
def test_bad_input_is_refused(ours, error):
    given = error.optimizer_error_input
    if issubclass(error.error_type, Warning):
        expected = pytest.warns(error.error_type, match=error.error_regex)
    else:  # ours refuse at construction what torch's refuse at the first step
        early = error.error_on == OptimizerErrorEnum.STEP_ERROR
        expected = pytest.raises(ValueError if early else error.error_type)
    with expected:
        ours([start()] if given.params is None else deepcopy(given.params), **given.kwargs)


@pytest.mark.parametrize(("ours", "makers"), SCHEDULERS)
def test_the_loss_falls_under_torchs_schedulers(ours, makers):
    weight = start()
    optimizer = ours([weight])
    schedulers = [make(optimizer) for make in makers]
    assert descend(weight, optimizer, 1, schedulers) > descend(weight, optimizer, 20, schedulers)
