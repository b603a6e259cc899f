"""Reading and steering an optimizer, also through the wrappers that frameworks put around it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from adlr import report
from adlr.base import RuleOptimizer
from adlr.ledger import Ledger, load


def current_lr(optimizer: Any) -> float:
    """The fastest group's rate in torch's units, with annealing and schedulers applied.

    Under `drift` it is the last step's, and 0.0 before any. Under `paper` and `caffe` it is the
    next step's. Where trained and fresh weights have different rates, it is that of the kind with
    the most tensors. On a GPU, asking waits for the device.
    """
    return diagnostics(optimizer)["lr"]


def diagnostics(optimizer: Any) -> dict[str, float]:
    """`lr` and its `ceiling`, the rule's `signal` and its `target`, and the steps `skipped`.

    The ceiling is that before any decay. Steps are skipped for non-finite gradients.

    Example:
        >>> adlr.diagnostics(adlr.AdLRAdamW(model.parameters()))
        {'lr': 0.0, 'ceiling': 0.0, 'signal': 0.0, 'target': 0.0, 'skipped': 0}
    """
    inner, ledger = _unwrap(optimizer)
    return report.numbers(optimizer.param_groups, ledger, inner._rule)


def explain(optimizer: Any) -> str:
    """In plain words, what the weights were taken for and what sets their rate now.

    Example:
        >>> print(adlr.explain(adlr.AdLRAdamW(model.parameters())))
        AdLRAdamW with the drift rule has taken no step yet. It examines the weights at its first.
    """
    inner, ledger = _unwrap(optimizer)
    return report.words(optimizer.param_groups, ledger, inner._rule)


def set_adapting(optimizer: Any, adapting: bool) -> None:
    """Holds the rule's rate where it is, or lets it move again. Decay goes on either way."""
    inner, ledger = _unwrap(optimizer)
    if not adapting and not inner._rule.lags and load(ledger, "clock", inner._rule).step == 0:
        raise ValueError("there is no rate to hold before the first step: set min_lr and max_lr")
    ledger["adapt"] = bool(adapting)


@contextmanager
def averaged(optimizer: Any) -> Iterator[None]:
    """Puts the averaged weights into the model, to evaluate or save it, and then takes them out.

    Batch norm's running statistics are not averaged.

    Example:
        >>> optimizer = adlr.AdLRAdamW(model.parameters(), average=True)
        >>> with adlr.averaged(optimizer):
        ...     prediction = model(torch.ones(4))
    """
    inner, ledger = _unwrap(optimizer)
    if not ledger["average"]:
        raise ValueError("this optimizer keeps no average: build it with average=True")
    live = {p: p.detach().clone() for p, state in inner.state.items() if state and p.requires_grad}
    try:
        with torch.no_grad():
            for param in live:
                param.copy_(inner.state[param]["average"])
        yield
    finally:
        with torch.no_grad():
            for param, weights in live.items():
                param.copy_(weights)


def _unwrap(optimizer: Any) -> tuple[RuleOptimizer, Ledger]:
    inner = optimizer
    while not (isinstance(inner, RuleOptimizer) and "_rule" in vars(inner)):
        # Lightning and accelerate keep it in `optimizer`, and ZeRO in `optim`.
        inner = getattr(inner, "optimizer", None) or getattr(inner, "optim", None)
        if inner is None:
            raise TypeError(f"{type(optimizer).__name__} is not an adlr optimizer and wraps none")
    return inner, inner._ledger()
