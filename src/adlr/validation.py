"""What a run learns from validation data: which weights were best, and when to slow down."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsFloat

import torch
from torch import nn

from adlr.averaging import has_batch_norm, ready_to_evaluate
from adlr.control import averaged, unwrap
from adlr.rule_optimizer import RuleOptimizer
from adlr.schedule import plateau
from adlr.state import best
from adlr.state.shared import SharedState, load, override, store
from adlr.tensors import shards
from adlr.tensors.buckets import device_of, members


def validate(
    optimizer: Any,
    model: nn.Module,
    loss: Callable[[], SupportsFloat] | SupportsFloat,
    batches: Iterable[Any] | None = None,
) -> float:
    """Keeps the weights if their validation loss is the best so far, and else lowers the rate.

    End the run with `load_best`. In a distributed run call this on every rank; their losses are
    averaged.

    Args:
        optimizer: an adlr optimizer, or a framework's wrapper of one.
        model: the module that it trains, whose buffers are kept with the best weights.
        loss: a function that scores the model, and lower is better. It is called in evaluation
            mode, without gradients, and with the averaged weights in the model. A number is
            taken as the score of the weights that the model has now.
        batches: as for `averaged`. Without them, a model with batch norm is scored unaveraged.

    Returns:
        The loss.

    Example:
        >>> optimizer = adlr.auto(model, total_steps=10_000)
        >>> loss = adlr.validate(optimizer, model, lambda: model(torch.ones(4)).square().mean())
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"validate takes the model before the loss, not {type(model).__name__}")
    if not callable(loss):
        return _record(optimizer, model, loss)
    with scored_weights(optimizer, model, batches), torch.no_grad():
        return _record(optimizer, model, loss())


def load_best(optimizer: Any, model: nn.Module) -> float:
    """Puts the weights with the lowest loss that `validate` saw into the model, and returns it.

    Example:
        >>> optimizer = adlr.auto(model, total_steps=10_000)
        >>> losses = [adlr.validate(optimizer, model, loss) for loss in (0.5, 0.25, 0.75)]
        >>> adlr.load_best(optimizer, model)
        0.25
    """
    if not has_best(optimizer):
        raise ValueError("there are no best weights: validate has been given no finite loss")
    inner, shared = unwrap(optimizer)
    best.put_buffers(model, shared["best_buffers"])
    inner._keeper.direction.switch("eval")
    params = [param for param, _ in members(optimizer.param_groups)]
    shards.put_weights(params, inner.state, best.WEIGHTS, inner._keeper.shard_group)
    shards.forget_gathered(model)
    return shared["best_loss"]


def has_best(optimizer: Any) -> bool:
    inner, shared = unwrap(optimizer)
    return shared["keep_best"] and _prepared(inner)["best_loss"] < math.inf


def expect_validation(optimizer: Any, average: bool) -> None:
    """Has the optimizer keep the best weights from now on, and an average unless it was told."""
    inner, shared = unwrap(optimizer)
    keeper, wanted = inner._keeper, {"keep_best": True}
    # A step that was captured would never update a new average.
    if average and not ("average" in keeper.options or keeper.options.get("capturable")):
        wanted["average"] = keeper.direction.mode() is None
    if any(value and not dict(shared)[name] for name, value in wanted.items()):
        keeper.options |= wanted
        override(shared, keeper.options, keeper.rule)
        keeper.admission_due = True


@contextmanager
def scored_weights(
    optimizer: Any, model: nn.Module, batches: Iterable[Any] | None = None
) -> Iterator[None]:
    """Evaluation mode, with the averaged weights in the model wherever that can be done."""
    can_average = batches is not None or not has_batch_norm(model)
    expect_validation(optimizer, can_average)
    inner, shared = unwrap(optimizer)
    direction, mode = inner._keeper.direction, inner._keeper.direction.mode()
    direction.switch("eval")
    try:
        with (
            averaged(optimizer, model, batches)
            if can_average and shared["average"]
            else ready_to_evaluate(model, batches, renew=mode is not None and batches is not None)
        ):
            yield
    finally:
        direction.switch(mode or "train")


@torch.inference_mode(False)  # or no step could change the state that is made here
def _prepared(optimizer: RuleOptimizer) -> SharedState:
    return optimizer._keeper.prepare(optimizer)


def _record(optimizer: Any, model: nn.Module, loss: Any) -> float:
    try:
        own = float(loss.detach() if isinstance(loss, torch.Tensor) else loss)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"the validation loss must be one number, not {loss!r:.60}") from error
    expect_validation(optimizer, average=False)
    inner, _ = unwrap(optimizer)
    shared = _prepared(inner)
    clock = load(shared, "clock", inner._keeper.rule)
    mean = shards.mean_over_ranks(own, device_of(optimizer.param_groups))
    if math.isfinite(mean) and mean <= shared["best_loss"]:
        best.keep(inner.state)
        shared["best_loss"], shared["best_step"] = mean, int(clock.step)
        shared["best_buffers"] = best.buffers_of(model)
    if shared["best_loss"] < math.inf:
        store(shared, "clock", clock._replace(plateau=plateau(shared["best_step"], clock.step)))
    return mean
