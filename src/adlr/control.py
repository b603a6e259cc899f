"""Reading and steering an optimizer, also through the wrappers that frameworks put around it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from adlr import report
from adlr.averaging import AVERAGE
from adlr.evaluation import ready_to_evaluate, restoring
from adlr.rule_optimizer import RuleOptimizer
from adlr.state.shared import SharedState, load
from adlr.tensors.buckets import members
from adlr.tensors.shards import put_weights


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
    inner, shared = unwrap(optimizer)
    return report.numbers(optimizer.param_groups, shared, inner._keeper.rule)


def explain(optimizer: Any) -> str:
    """In plain words, what the weights were taken for and what sets their rate now.

    Example:
        >>> print(adlr.explain(adlr.AdLRAdamW(model.parameters())))
        AdLRAdamW with the drift rule has taken no step yet. It examines the weights at its first.
    """
    inner, shared = unwrap(optimizer)
    return report.words(optimizer.param_groups, shared, inner._keeper.rule)


def set_adapting(optimizer: Any, adapting: bool) -> None:
    """Holds the rule's rate where it is, or lets it move again. Decay goes on either way."""
    inner, shared = unwrap(optimizer)
    rule = inner._keeper.rule
    if not adapting and not rule.starts_at_lr and load(shared, "clock", rule).step == 0:
        raise ValueError("there is no rate to hold before the first step: set min_lr and max_lr")
    shared["adapt"] = bool(adapting)


@contextmanager
def averaged(
    optimizer: Any, model: nn.Module | None = None, batches: Iterable[Any] | None = None
) -> Iterator[None]:
    """Puts the averaged weights into the model, to evaluate or save it, and then takes them out.

    Args:
        optimizer: one that was built with `average=True`. Under ZeRO, call this on every rank.
        model: if given, it is in evaluation mode inside the block.
        batches: for a model with batch norm, some training batches, from which its statistics are
            taken anew. Each is an input, a sequence that begins with one, or a dictionary of them.

    Example:
        >>> optimizer = adlr.AdLRAdamW(model.parameters(), average=True)
        >>> with adlr.averaged(optimizer, model):
        ...     prediction = model(torch.ones(4))
    """
    inner, shared = unwrap(optimizer)
    if not shared["average"]:
        raise ValueError("this optimizer keeps no average: build it with average=True")
    if model is None and batches is not None:
        raise ValueError("averaged needs the model to run the batches through")
    params = [param for param, _ in members(optimizer.param_groups) if param.requires_grad]
    with restoring(params):
        put_weights(params, inner.state, AVERAGE, inner._keeper.shard_group)
        with ready_to_evaluate(model, batches) if model is not None else nullcontext():
            yield


def unwrap(optimizer: Any) -> tuple[RuleOptimizer, SharedState]:
    inner = optimizer
    while not (isinstance(inner, RuleOptimizer) and "_keeper" in vars(inner)):
        # Lightning and accelerate keep it in `optimizer`, and ZeRO in `optim`.
        inner = getattr(inner, "optimizer", None) or getattr(inner, "optim", None)
        if inner is None:
            raise TypeError(f"{type(optimizer).__name__} is not an adlr optimizer and wraps none")
    return inner, inner._keeper.shared(inner.param_groups)
