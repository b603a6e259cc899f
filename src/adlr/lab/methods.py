"""The optimizers that the command line knows. A new one is a line in a table."""

import math
from typing import Any

import torch
from torch.optim import Optimizer

import adlr
from adlr.checks import require_choice
from adlr.lab.errors import InputError
from adlr.lab.models.classifier import Classifier
from adlr.lab.settings import Method

OURS = ("adlr", "adlr-adamw", "adlr-muon")
CONSTANT_RATE: dict[str, tuple[type[Optimizer], dict[str, Any]]] = {
    "sgd": (torch.optim.SGD, {"momentum": 0.9, "fused": True}),
    "adam": (torch.optim.Adam, {"fused": True}),
}


def choose(optimizer: str, rule: str | None, lr: float, options: dict[str, Any]) -> Method:
    """Checks a user's choice, and drops the rate where it has no effect."""
    try:
        require_choice("the optimizer", optimizer, (*OURS, *CONSTANT_RATE))
        if not 0 < lr < math.inf:
            raise ValueError(f"--lr must be above 0 and finite, not {lr}")
        if optimizer == "adlr":
            rule = rule or "drift"
            adlr.AdLR([torch.zeros(1)], lr, rule=rule, **options)
        elif options or rule not in (None, "drift" if optimizer in OURS else None):
            setting = min(options) if options else f"rule {rule}"
            raise ValueError(f"{optimizer} has no {setting}: only the optimizer adlr has")
    except ValueError as error:
        raise InputError(error) from error
    needs_rate = optimizer in CONSTANT_RATE or rule not in (None, "drift")
    return Method(
        optimizer, rule if optimizer == "adlr" else None, lr if needs_rate else None, options
    )


def build(method: Method, model: Classifier, steps: int) -> Optimizer:
    if method.optimizer == "adlr-muon":
        return adlr.AdLRMuon(model, total_steps=steps)
    if method.optimizer == "adlr-adamw":
        return adlr.AdLRAdamW(model.parameters(), total_steps=steps)
    if method.lr is None:
        return adlr.AdLR(model.parameters(), total_steps=steps)
    if method.rule:
        return adlr.AdLR(model.parameters(), method.lr, rule=method.rule, **method.options)
    groups: dict[float, list[torch.Tensor]] = {}
    for name, weight in model.named_parameters():
        groups.setdefault(method.lr * model.lr_multiplier(name), []).append(weight)
    kind, settings = CONSTANT_RATE[method.optimizer]
    return kind([{"params": weights, "lr": lr} for lr, weights in groups.items()], **settings)


def rate_of(method: Method, optimizer: Optimizer) -> float:
    if method.optimizer in CONSTANT_RATE and method.lr:
        return method.lr
    return adlr.current_lr(optimizer)
