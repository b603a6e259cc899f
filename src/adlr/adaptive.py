"""The rule around an optimizer of the user's choice."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from adlr.directions.wrapped import Wrapped
from adlr.options import Options, require_supported
from adlr.rule_optimizer import RuleOptimizer
from adlr.rules.drift import Drift
from adlr.schedule import note_first_lr
from adlr.state.shared import KEY
from adlr.tensors.buckets import Group

SHARED_WITH_INNER = ("defaults", "state", "param_groups")


def _of_inner(name: str) -> Any:
    return property(
        lambda self: getattr(self.inner, name), lambda self, new: setattr(self.inner, name, new)
    )


class Adaptive(RuleOptimizer):
    """Any optimizer that takes an `lr`, at a rate that the `drift` rule finds.

    Use it in place of the optimizer that it wraps, which stays at `.inner`. Say how the run ends:
    give `total_steps`, or use a scheduler that decays, or set `average`.

    Args:
        optimizer: of its `lr` only ratios matter, between groups and over time.
        pretrained, **options: as for `AdLRAdamW`; `total_steps` is among them.

    Example:
        >>> optimizer = adlr.Adaptive(torch.optim.RMSprop(model.parameters()), total_steps=10_000)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> adlr.current_lr(optimizer) > 0
        True
    """

    defaults: dict[str, Any] = _of_inner("defaults")
    state: defaultdict[Tensor, Any] = _of_inner("state")
    param_groups: list[Group] = _of_inner("param_groups")

    def __init__(
        self, optimizer: Optimizer, *, pretrained: bool | None = None, **options: Unpack[Options]
    ) -> None:
        _require_wrappable(optimizer)
        self.inner, self.name = optimizer, f"Adaptive({type(optimizer).__name__})"
        direction = self._wrapped = Wrapped(optimizer)
        super().__init__([], {}, Drift(pretrained), direction, **options)
        direction.hidden_names = self._keeper.own_names()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, unless a gradient is not finite or all of them are zero."""
        if torch.compiler.is_compiling():  # only the host can skip another optimizer's step
            return torch.compiler.disable(self._step)(closure)
        return self._step(closure)

    def train(self) -> None:
        """For an inner optimizer with modes, such as Schedule-Free. Frameworks call it."""
        self._wrapped.switch("train")

    def eval(self) -> None:
        self._wrapped.switch("eval")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)
        self._enrol(self.param_groups[-1])

    def _take_groups(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self.__setstate__({})  # torch's own set-up, without new groups
        for group in self.param_groups:
            self._enrol(group)

    def _enrol(self, group: Group) -> None:
        require_supported(group["params"], self._keeper.shard_group)
        note_first_lr(group)

    def _usual_lr(self) -> object:
        lr = inspect.signature(type(self.inner)).parameters.get("lr")
        return lr and lr.default

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "inner": self.inner, "_wrapped": self._wrapped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k not in SHARED_WITH_INNER})


def _require_wrappable(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Adaptive wraps an optimizer that is already built, not {optimizer!r:.60}")
    name, groups = type(optimizer).__name__, optimizer.param_groups
    if any(KEY in group for group in groups):
        raise ValueError(f"this {name} has adlr's rule already")
    if any(group.get("lr") is None for group in groups):
        raise ValueError(f"this {name} has no lr for Adaptive to set: build it with one")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ValueError(f"{name} evaluates the loss within its step, which Adaptive cannot follow")
    if isinstance(optimizer, torch.optim.Rprop):
        raise ValueError("Rprop reads its lr only once, so Adaptive cannot steer it")
    if hasattr(optimizer, "consolidate_state_dict"):
        raise ValueError("Adaptive goes inside ZeroRedundancyOptimizer, not around it")
