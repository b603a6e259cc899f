"""What `torch.optim.Optimizer` asks of us: groups, closures, saving and loading."""

import math
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from numbers import Integral
from typing import Any, ClassVar, TypedDict, TypeVar, Unpack, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from adlr.averaging import new_average
from adlr.batches import Buffers, Group, gather
from adlr.checks import require_range
from adlr.directions import Direction
from adlr.engine import fastest_lr, take_step
from adlr.ledger import FORMAT, KEY, Ledger, require_match
from adlr.rules import Rule
from adlr.sample import LARGE
from adlr.schedule import OVERTIME, Clock
from adlr.shards import is_flat_shard

Loss = TypeVar("Loss")


class SharedOptions(TypedDict, total=False):
    """The keywords that every class takes. They hold for all groups alike."""

    total_steps: int | None
    min_lr: float
    max_lr: float
    average: bool
    shard_group: dist.ProcessGroup | None


class RuleOptimizer(Optimizer):
    """A rule joined to a direction."""

    name: ClassVar[str]

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        rule: Rule,
        direction: Direction,
        **options: Unpack[SharedOptions],
    ) -> None:
        if unknown := options.keys() - SharedOptions.__annotations__.keys():
            raise TypeError(f"{self.name} got an unexpected keyword argument {min(unknown)!r}")
        total_steps = options.get("total_steps")
        min_lr, max_lr = options.get("min_lr", 0.0), options.get("max_lr", math.inf)
        if total_steps is not None and not (isinstance(total_steps, Integral) and total_steps > 0):
            raise ValueError(f"total_steps must be a whole number above 0, not {total_steps!r}")
        require_range("min_lr", min_lr)
        if not (max_lr > 0 and max_lr >= min_lr):
            raise ValueError(f"max_lr must be above 0 and at least min_lr, not {max_lr}")
        self._rule, self._direction, self._options = rule, direction, options
        super().__init__(params, defaults)
        if not (first_lr := float(fastest_lr(self.param_groups))):
            raise ValueError("lr must be above 0 in at least one group")
        self.param_groups[0][KEY] = Ledger(
            format=FORMAT,
            optimizer=self.name,
            rule=rule.name,
            options=asdict(rule),
            total_steps=total_steps and int(total_steps),
            min_lr=float(min_lr),
            max_lr=float(max_lr),
            average=options.get("average", False),
            adapt=True,
            turn=0,
            clock=torch.tensor(Clock(first_lr), dtype=torch.float64, device="cpu"),
            numbers=torch.tensor(rule.start(first_lr), dtype=torch.float64, device="cpu"),
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._check(param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    def _check(self, group: Group) -> None:
        for key in ("lr", "weight_decay", "eps"):
            require_range(key, float(group.get(key, 0)))
        require_range("momentum", group.get("momentum", 0), below=1)
        for index, beta in enumerate(group.get("betas", ())):
            require_range(f"betas[{index}]", beta, below=1)
        shared: dict[str, Any] = {"rule": self._rule.name, **asdict(self._rule), **self._options}
        for key in group.keys() & {*shared, *SharedOptions.__annotations__}:
            if group[key] != shared.get(key):
                raise ValueError(f"{key} holds for all groups: pass it to the constructor")
        for param in group["params"]:
            if param.is_complex():
                raise ValueError("adlr takes no complex parameters: use torch.view_as_real")
            if is_flat_shard(param) and not self._options.get("shard_group"):
                raise ValueError(
                    "these parameters are FSDP1 shards, and each rank would find a rate of its "
                    "own: pass shard_group=model.process_group"
                )

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Takes one step, unless a gradient is not finite or all of them are zero."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups, shard_group = self.param_groups, self._options.get("shard_group")
        with torch.no_grad():
            batches = [batch for group in groups for batch in gather(group, self._buffers_of)]
            if batches or shard_group:  # a rank with no gradient must still join the others
                take_step(groups, batches, self._rule, self._direction, shard_group)
        if not torch.compiler.is_compiling():
            self._warn_past_the_end(groups[0][KEY])
        return loss

    def _warn_past_the_end(self, ledger: Ledger) -> None:
        total, earlier = ledger["total_steps"], ledger["turn"] - 1
        if total and earlier > 0 and earlier % total == 0:
            warnings.warn(
                f"this step is past total_steps={total}: unless a scheduler has taken "
                f"over, training goes on at {OVERTIME:.0%} of the rate",
                stacklevel=2,
            )

    def _buffers_of(self, param: Tensor) -> Buffers:
        buffers: Buffers | None = self.state.get(param)
        if not buffers:
            # All at once, since distributed checkpoints want state for every trainable parameter.
            training = [(w, g) for w, g in self._members() if w.requires_grad or w.grad is not None]
            large = sum([weight.numel() for weight, _ in training]) > LARGE
            average = self.param_groups[0][KEY]["average"]
            for weight, group in training:
                if not self.state.get(weight):
                    self.state[weight] = self._new_buffers(weight, group, large, average)
            buffers = self.state[param]
        return buffers

    def _members(self) -> list[tuple[Tensor, Group]]:
        return [(param, group) for group in self.param_groups for param in group["params"]]

    def _new_buffers(self, param: Tensor, group: Group, large: bool, average: bool) -> Buffers:
        buffers = {**self._direction.buffers(param, group), **self._rule.buffers(param, large)}
        return {**buffers, **new_average(param)} if average else buffers

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads a state of this class, rule and model; any other raises and changes nothing.

        Saved settings replace the constructor's, as in torch, but for a given `total_steps`.
        """
        restored: dict[Tensor, Buffers] = {}

        # As hooks, so that a user's own hooks run before the first and after the second.
        def check(_: Optimizer, saved: StateDict) -> StateDict:
            require_match(saved["param_groups"], self.name, self._rule.name)
            restored.update(self._restore(saved))
            return {**saved, "state": {}}  # torch would cast it to the weights' dtype

        def install(_: Optimizer) -> None:
            self.state.update(restored)
            ledger = self.param_groups[0][KEY]
            self._rule = replace(self._rule, **ledger["options"])
            if total_steps := self._options.get("total_steps"):
                ledger["total_steps"] = int(total_steps)

        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def _restore(self, saved: StateDict) -> dict[Tensor, Buffers]:
        """Copies of the saved buffers, with the device, dtype and layout that a step expects."""
        groups = saved["param_groups"]
        theirs, ours = ([len(g["params"]) for g in side] for side in (groups, self.param_groups))
        if theirs != ours:
            raise ValueError(
                f"this state is from another model: its groups hold {theirs} parameters, not {ours}"
            )
        restored = {}
        keys = [(key, group) for group in groups for key in group["params"]]
        for (param, _), (key, group) in zip(self._members(), keys, strict=True):
            if not (old := saved["state"].get(key)):
                continue
            large = "anchor" in old and old["anchor"].shape != param.shape
            new = self._new_buffers(param, group, large, groups[0][KEY]["average"])
            found, wanted = ({k: tuple(v.shape) for k, v in side.items()} for side in (old, new))
            if found != wanted:
                raise ValueError(
                    f"this state is from another model: parameter {key} has {found}, not {wanted}"
                )
            restored[param] = {name: buffer.copy_(old[name]) for name, buffer in new.items()}
        return restored

    def __getstate__(self) -> dict[str, Any]:
        ours = {name: getattr(self, name) for name in ("_rule", "_direction", "_options")}
        return {**super().__getstate__(), **ours}
