"""The optimizers that the command line knows. A new one is a line in `KNOWN`."""

import math
import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

import adlr
from adlr.lab import notation
from adlr.lab.errors import InputError
from adlr.lab.models.classifier import Classifier
from adlr.lab.settings import OURS, Method
from adlr.rule_optimizer import RuleOptimizer


class Kind(NamedTuple):
    path: str
    defaults: tuple[tuple[str, Any], ...] = ()
    needs_rate: bool = True
    takes_module: bool = False
    needs_schedule: bool = True


KNOWN = {
    "adlr-auto": Kind("adlr.auto", needs_rate=False, takes_module=True),
    "adlr": Kind("adlr.AdLR", needs_rate=False, takes_module=True),
    "adlr-adamw": Kind("adlr.AdLRAdamW", needs_rate=False, takes_module=True),
    "adlr-muon": Kind("adlr.AdLRMuon", needs_rate=False, takes_module=True),
    "sgd": Kind("torch.optim.SGD", (("momentum", 0.9),)),
    "adam": Kind("torch.optim.Adam"),
    "adamw": Kind("torch.optim.AdamW"),
    "adagrad": Kind("torch.optim.Adagrad"),
    "adadelta": Kind("torch.optim.Adadelta"),
    "muon": Kind("adlr.lab.torch_muon.MuonWithAdamW", takes_module=True),
    "prodigy": Kind("prodigyopt.Prodigy", needs_rate=False),
    "schedule-free": Kind("schedulefree.AdamWScheduleFree", needs_schedule=False),
}
PAPER_BASELINES = ("sgd", "adam")


def grid(names: Iterable[str], rates: Sequence[float], rule: str | None = None) -> list[Method]:
    """Each optimizer at each rate, or at those that it names itself, or once if it needs none."""
    cells: list[Method] = []
    for name, own_rule, options in map(notation.parse, names):
        if own_rule and rule and own_rule != rule:
            raise InputError(f"{name}:{own_rule} and --rule {rule} disagree")
        own = options.pop("lr", [])
        for rate in (own if isinstance(own, list) else [own]) or rates:
            method = _choose(name, own_rule or rule, rate, options)
            if own and not name.startswith(OURS):
                method = replace(method, lr=float(rate))  # for Prodigy, a multiplier
            if method not in cells:
                cells.append(method)
    return cells


def _choose(name: str, rule: str | None, lr: Any, options: dict[str, Any]) -> Method:
    if name not in KNOWN and "." not in name:
        raise InputError(
            f"the optimizer must be one of {', '.join(KNOWN)}, or an import path, not {name!r}"
        )
    if not (isinstance(lr, int | float) and 0 < lr < math.inf):
        raise InputError(f"--lr must be above 0 and finite, not {lr}")
    if "rule" in options:
        raise InputError(f"write the rule after a colon, as in adlr:{options['rule']}")
    if name == "adlr":
        rule = rule or "drift"
    elif rule is None or (rule == "drift" and name.startswith(OURS)):
        rule = None
    else:
        raise InputError(f"{name} has no rule {rule}: only the optimizer adlr has")
    needs_rate = _kind(name).needs_rate or rule not in (None, "drift")
    return Method(name, rule, float(lr) if needs_rate else None, options)


def require_buildable(methods: Iterable[Method], model: nn.Module) -> None:
    """Takes a made-up step with each optimizer, on a model that is not used again."""
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight) if weight.requires_grad else None
    for method in {method.label: method for method in methods}.values():
        try:
            optimizer = build(method, model, steps=1)
            set_mode(optimizer, "train")
            optimizer.step()
        except ModuleNotFoundError as error:
            raise InputError(f"{method.optimizer} needs {error.name}: install it") from error
        except Exception as error:  # other people's optimizers raise anything
            raise InputError(f"{method.label}: {error}") from error


def build(method: Method, model: nn.Module, steps: int) -> Any:
    kind = _kind(method.optimizer)
    make = pkgutil.resolve_name(kind.path)
    if method.optimizer not in KNOWN and not (
        isinstance(make, type) and issubclass(make, Optimizer)
    ):
        raise TypeError("that is no subclass of torch.optim.Optimizer")
    options = dict(kind.defaults)
    if method.rule:
        options["rule"] = method.rule
    if method.lr:
        options["lr"] = method.lr
    elif _is_drift(method):
        options["total_steps"] = steps
    params: Any = model if kind.takes_module else model.parameters()
    if method.optimizer in PAPER_BASELINES and isinstance(model, Classifier):
        params, options["fused"] = model.groups(options["lr"]), True
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in method.options.items()}
    return make(params, **options | given)


def anneals_itself(method: Method) -> bool:
    return _is_drift(method) or not _kind(method.optimizer).needs_schedule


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
    return method.optimizer.startswith(OURS) and method.lr is None


def _kind(name: str) -> Kind:
    return KNOWN.get(name, Kind(name))
