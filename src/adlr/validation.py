"""What a run learns from validation data: which weights were best, and when to slow down."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsFloat

import torch
from torch import nn

from adlr import notices
from adlr.averaging import restart_averages
from adlr.control import averaged, unwrap
from adlr.evaluation import forget_gathered, has_batch_norm, ready_to_evaluate
from adlr.rule_optimizer import RuleOptimizer
from adlr.schedule import Clock, plateau_decay
from adlr.state import best
from adlr.state.shared import SharedState, load, store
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
    inner, shared, clock = _admitted(optimizer)
    if (kept := shared["best"])["loss"] == math.inf:
        raise ValueError("there are no best weights: validate has been given no finite loss")
    if _was_still_improving(kept, clock):
        notices.say_steps_are_unchecked(int(clock.step) - kept["step"])
    forget_gathered(model)
    best.restore_rest(kept, model)
    inner._keeper.direction.switch("eval")
    params = [param for param, _ in members(optimizer.param_groups)]
    shards.put_weights(params, inner.state, best.WEIGHTS, inner._keeper.shard_group)
    _restart_average(inner, shared, clock)
    return kept["loss"]


def forget_best(optimizer: Any) -> None:
    """Begins anew, for when the validation data or the score change, or other weights are loaded.

    Example:
        >>> optimizer = adlr.auto(model, total_steps=10_000)
        >>> _ = adlr.validate(optimizer, model, 0.25)
        >>> adlr.forget_best(optimizer)
        >>> _ = adlr.validate(optimizer, model, 0.75)
        >>> adlr.load_best(optimizer, model)
        0.75
    """
    inner, shared = unwrap(optimizer)
    inner._keeper.forget_best(shared)
    _restart_average(inner, shared, load(shared, "clock", inner._keeper.rule))


def end_on_best(optimizer: Any, model: nn.Module) -> None:
    """`load_best`, unless the run went on after a last check that was also its best."""
    _, shared, clock = _admitted(optimizer)
    if shared["best"]["loss"] < math.inf and not _was_still_improving(shared["best"], clock):
        load_best(optimizer, model)


def expect_validation(optimizer: Any, average: bool) -> None:
    """Keeps the best weights from now on. A user's own `average=` wins over this one."""
    inner, shared = unwrap(optimizer)
    keeper = inner._keeper
    keeper.switch_on(shared, "keep_best")
    # Schedule-Free has an average, and a step that was captured would never update a new one.
    settled = "average" in keeper.options or keeper.options.get("capturable")
    if average and not (settled or keeper.direction.mode()):
        keeper.switch_on(shared, "average")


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


def _record(optimizer: Any, model: nn.Module, loss: Any) -> float:
    try:
        own = float(loss.detach() if isinstance(loss, torch.Tensor) else loss)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"the validation loss must be one number, not {loss!r:.60}") from error
    expect_validation(optimizer, average=False)
    inner, shared, clock = _admitted(optimizer)
    mean = shards.mean_over_ranks(own, device_of(optimizer.param_groups))
    kept, params = shared["best"], [param for param, _ in members(optimizer.param_groups)]
    forget_gathered(model)  # which would pass for weights of another optimizer's
    best.record(kept, mean, int(clock.step), model, params, inner.state)
    if kept["loss"] < math.inf:
        decay = plateau_decay(max(kept["step"], kept["first_check"]), clock.step)
        store(shared, "clock", clock._replace(plateau=decay))
    return mean


@torch.inference_mode(False)  # or no step could change the state that is made here
def _admitted(optimizer: Any) -> tuple[RuleOptimizer, SharedState, Clock]:
    inner, _ = unwrap(optimizer)
    shared = inner._keeper.prepare(inner)
    return inner, shared, load(shared, "clock", inner._keeper.rule)


def _was_still_improving(kept: best.Best, clock: Clock) -> bool:
    return kept["step"] == kept["last_check"] and bool(clock.step > kept["step"])


def _restart_average(optimizer: RuleOptimizer, shared: SharedState, clock: Clock) -> None:
    restart_averages(optimizer.param_groups, optimizer.state)
    shared["averaged_since"] = int(clock.step)
