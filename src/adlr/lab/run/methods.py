"""The optimizers that the command line knows. A new one is a line in `KNOWN`."""

import math
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

import adlr
from adlr.lab.errors import InputError
from adlr.lab.run import notation
from adlr.lab.run.code import code_of
from adlr.lab.settings import OURS, Method, Setup
from adlr.lab.tasks.models.classifier import Classifier
from adlr.rule_optimizer import RuleOptimizer

WARM_UP = 0.05  # of the steps
SCHEDULES: dict[str, Callable[[int, int, int], float]] = {  # of steps done, of warm-up, and planned
    "linear": lambda done, warm, end: min((done + 1) / warm, (end - done) / max(1, end - warm)),
    "constant": lambda done, warm, end: min((done + 1) / warm, 1),
    "decay": lambda done, warm, end: 1 - done / end,
    "cosine": lambda done, warm, end: (1 + math.cos(math.pi * done / end)) / 2,
}


class Kind(NamedTuple):
    path: str
    first_rate: float | None = 1e-3  # where its search begins; None if it finds its own
    defaults: tuple[tuple[str, Any], ...] = ()
    schedule: str | None = "linear"
    takes_module: bool = False


FUSED = (("fused", True),)
KNOWN = {
    "adlr-auto": Kind("adlr.auto", takes_module=True),
    "adlr": Kind("adlr.AdLR", takes_module=True),
    "adlr-adamw": Kind("adlr.AdLRAdamW", takes_module=True),
    "adlr-muon": Kind("adlr.AdLRMuon", takes_module=True),
    "sgd": Kind("torch.optim.SGD", 0.064, (("momentum", 0.9),)),
    "adam": Kind("torch.optim.Adam", 4e-3, FUSED),
    "adamw": Kind("torch.optim.AdamW", 4e-3, FUSED),
    "adagrad": Kind("torch.optim.Adagrad", 0.032),
    "adadelta": Kind("torch.optim.Adadelta", 1.0),
    "muon": Kind("adlr.lab.run.torch_muon.MuonWithAdamW", 4e-3, takes_module=True),
    "prodigy": Kind("prodigyopt.Prodigy", None, schedule="cosine"),
    "schedule-free": Kind("schedulefree.AdamWScheduleFree", 8e-3, schedule=None),
}
PAPER_BASELINES = ("sgd", "adam")


class Entry(NamedTuple):
    """An optimizer in a study."""

    method: Method  # without a rate
    rates: Sequence[float | None]
    extends: bool = False  # whether a search may go beyond those rates


def entry(text: str, rates: Sequence[float] = (), rule: str | None = None) -> Entry:
    """At the rates that it names itself, or else from these, or once if it needs none."""
    name, own_rule, options = notation.parse(text)
    if name not in KNOWN and "." not in name:
        raise InputError(
            f"the optimizer must be one of {', '.join(KNOWN)}, or an import path, not {name!r}"
        )
    if own_rule and rule and own_rule != rule:
        raise InputError(f"{name}:{own_rule} and --rule {rule} disagree")
    if "rule" in options:
        raise InputError(f"write the rule after a colon, as in adlr:{options['rule']}")
    rule = own_rule or rule or ("drift" if name == "adlr" else None)
    if name != "adlr" and rule not in (None, "drift"):
        raise InputError(f"{name} has no rule {rule}: only the optimizer adlr has")
    own = options.pop("lr", [])
    own = own if isinstance(own, list) else [own]
    for rate in [*own, *rates]:
        if not (isinstance(rate, int | float) and 0 < rate < math.inf):
            raise InputError(f"--lr must be above 0 and finite, not {rate}")
    method = Method(name, None if name.startswith(f"{OURS}-") else rule, options=options)
    first = _kind(method).first_rate
    if _is_drift(method) and own:
        raise InputError(f"{name} finds its own rate under drift: bound it with max_lr or min_lr")
    if _is_drift(method) or not (own or first):
        return Entry(method, [None])
    return Entry(method, [*dict.fromkeys(map(float, own or rates))] or [first], not own)


def tried(entries: Iterable[Entry], model: nn.Module, setup: Setup) -> list[Entry]:
    """Takes a made-up step with each, on a model that is not used again, and notes its code."""
    found = []
    for method, rates, extends in entries:
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight) if weight.requires_grad else None
        try:
            optimizer = build(replace(method, lr=rates[0]), model, setup)
            schedule_of(method, setup)
            set_mode(optimizer, "train")
            optimizer.step()
        except ModuleNotFoundError as error:
            raise InputError(f"{method.optimizer} needs {error.name}: install it") from error
        except Exception as error:  # other people's optimizers raise anything
            raise InputError(f"{method.label}: {error}") from error
        if setup.search and not extends and len(rates) == 1 and rates[0]:
            method = replace(method, lr=rates[0], fixed=True)
        found.append(Entry(replace(method, code=code(method)), rates, extends))
    return found


def code(method: Method) -> str:
    make = pkgutil.resolve_name(_kind(method).path)
    return code_of(make.__module__, on_adlr=method.is_ours or None)


def build(method: Method, model: nn.Module, setup: Setup) -> Any:
    kind, known = _kind(method), method.optimizer in KNOWN
    make = pkgutil.resolve_name(kind.path)
    if not (known or (isinstance(make, type) and issubclass(make, Optimizer))):
        raise TypeError("that is no subclass of torch.optim.Optimizer")
    options = dict(kind.defaults) | ({"lr": method.lr} if method.lr else {})
    if "foreach" in method.options or any(weight.is_complex() for weight in model.parameters()):
        options.pop("fused", None)
    params: Any = model if kind.takes_module else model.parameters()
    if method.optimizer in PAPER_BASELINES and isinstance(model, Classifier):
        params, options["fused"] = model.groups(method.lr or 1.0), True
    if method.optimizer == "schedule-free" and setup.anneal:
        options["warmup_steps"] = round(WARM_UP * setup.steps)
    options |= {k: tuple(v) if isinstance(v, list) else v for k, v in method.options.items()}
    options.pop("schedule", None)
    end: Any = {"total_steps": setup.horizon or setup.steps} if _is_drift(method) else {}
    end |= {"keep_best": True, "average": True} if validates(method, setup) else {}
    if method.optimizer == "adlr":
        options["rule"] = method.rule
    elif method.rule and not issubclass(make, RuleOptimizer):
        ours = {key: options.pop(key) for key in ("keep_best", "average") if key in options}
        return adlr.Adaptive(make(params, **options), **end | ours)
    return make(params, **end | options)


def validates(method: Method, setup: Setup) -> bool:
    """Whether the run hands its validation scores to `adlr.validate`."""
    possible = _is_drift(method) and setup.validation != 0 and setup.tests > 1
    return possible and bool(method.options.get("keep_best", True))


def schedule_of(method: Method, setup: Setup) -> Callable[[int], float] | None:
    """The multiplier of `lr` after so many steps, unless the optimizer anneals by itself."""
    usual = _kind(method).schedule if setup.anneal and not _is_drift(method) else None
    if (name := method.options.get("schedule", usual)) is None:
        return None
    if name not in SCHEDULES:
        raise ValueError(f"the schedule must be None or one of {', '.join(SCHEDULES)}")
    warm, end = max(1, round(WARM_UP * setup.steps)), setup.horizon or setup.steps
    return lambda done: SCHEDULES[name](done, warm, end)


def set_mode(optimizer: Any, mode: str) -> None:
    """Schedule-Free has `train` and `eval`, as a model has."""
    if switch := getattr(optimizer, mode, None):
        switch()


def rate_of(optimizer: Any) -> float:
    if isinstance(optimizer, RuleOptimizer):
        return adlr.current_lr(optimizer)
    group = optimizer.param_groups[0]
    return float(group["lr"] * group.get("d", 1))  # Prodigy and its kin keep their rate in d


def skipped(optimizer: Any) -> float:
    return adlr.diagnostics(optimizer)["skipped"] if isinstance(optimizer, RuleOptimizer) else 0


def _is_drift(method: Method) -> bool:
    return method.is_ours and method.rule in (None, "drift")


def _kind(method: Method) -> Kind:
    return KNOWN.get(method.optimizer, Kind(method.optimizer))
