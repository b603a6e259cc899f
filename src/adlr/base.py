"""What `torch.optim.Optimizer` asks of us: groups, closures, saving and loading."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from numbers import Integral
from typing import Any, ClassVar, TypedDict, TypeVar, Unpack, overload

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from adlr import report
from adlr.averaging import new_average
from adlr.batches import Buffers, Group, gather
from adlr.checks import require_range
from adlr.directions import Direction
from adlr.engine import fastest_lr, take_step
from adlr.ledger import FORMAT, KEY, Ledger, load, require_match, saved_form, store
from adlr.matrices import is_matrix
from adlr.migration import upgrade
from adlr.non_finite import require_progress
from adlr.rules import Rule
from adlr.sample import LARGE, SAMPLED
from adlr.schedule import OVERTIME, Clock
from adlr.shards import from_every_rank, is_flat_shard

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
    _names: Mapping[Tensor, str] = {}  # of the parameters, if a module was given

    def __init__(
        self,
        params: nn.Module | ParamsT,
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
        if isinstance(params, nn.Module):
            self._names = {param: name for name, param in params.named_parameters()}
            params = self._groups_of(params)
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
            admitted=0,
            tensors=dict.fromkeys(rule.parts, 0),
            top_share=dict.fromkeys(rule.parts, 1.0),
            numbers={
                "clock": Clock(first_lr)._asdict(),
                **{part: rule.start(first_lr)._asdict() for part in rule.parts},
            },
        )

    def _groups_of(self, model: nn.Module) -> ParamsT:
        return model.parameters()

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
        if torch.compiler.is_compiling():
            from adlr.tracing import admit_for_real

            admit_for_real(self)
        elif self._ledger()["turn"] == 0:
            self._admit()
        groups, shard_group = self.param_groups, self._options.get("shard_group")
        with torch.no_grad():
            how = self._rule, self._direction, shard_group
            while not take_step(groups, gather(groups, self.state), *how):
                self._admit()
        require_progress(groups, self._names, self._rule)
        if not torch.compiler.is_compiling():
            self._warn_past_the_end(groups[0][KEY])
        return loss

    def _ledger(self) -> Ledger:
        ledger: Ledger = self.param_groups[0][KEY]
        if ledger["format"] < FORMAT:  # ZeRO loads state without `load_state_dict`
            ledger.update(upgrade(ledger, self.state.values(), self._rule))
            ledger.pop("clock")  # type: ignore[typeddict-item]
        return ledger

    def _warn_past_the_end(self, ledger: Ledger) -> None:
        total, earlier = ledger["total_steps"], ledger["turn"] - 1
        if total and earlier > 0 and earlier % total == 0:
            warnings.warn(
                f"this step is past total_steps={total}: unless a scheduler has taken "
                f"over, training goes on at {OVERTIME:.0%} of the rate",
                stacklevel=2,
            )

    @torch.no_grad()
    def _admit(self) -> None:
        """Gives state and a part to the parameters that train and have none.

        Until a step is taken all count as new, since weights are often loaded late.
        """
        ledger, rule, shard_group = self._ledger(), self._rule, self._options.get("shard_group")
        clock, large = load(ledger, "clock", rule), self._is_large()
        members: dict[Tensor, int | None] = {}
        # All at once, since distributed checkpoints want state for every trainable parameter.
        for param, group in self._members():
            if param.requires_grad or param.grad is not None or self.state.get(param):
                kept = self.state.get(param, {}) if clock.step else {}
                if large and not _is_thinned(param, kept) and param.ndim > 1:
                    # The model has grown large: the samples become those that a new optimizer has.
                    kept = {name: value for name, value in kept.items() if name not in SAMPLED}
                if not {"part", *self._rule.buffers(param, large)} <= kept.keys():
                    new = self._new_buffers(param, group, large, ledger["average"])
                    self.state[param] = new | kept
                members[param] = kept.get("part")
        if not any(from_every_rank([None in members.values()], shard_group)):
            return
        states = [
            load(ledger, name, rule) if clock.step else rule.start(clock.first_lr)
            for name in rule.parts
        ]
        parts, states = rule.admit(members, states, ledger["adapt"], shard_group)
        for param, part in zip(members, parts, strict=True):
            self.state[param]["part"] = part
        lrs = {w: float(g.get("initial_lr") or g["lr"]) for w, g in self._members()}
        own = [(part, is_matrix(w), lrs[w]) for w, part in zip(members, parts, strict=True)]
        everyone = from_every_rank(own, shard_group)
        several = len({part for part, _, _ in everyone}) > 1
        for index, (name, state) in enumerate(zip(rule.parts, states, strict=True)):
            inside = [(matrix, lr) for part, matrix, lr in everyone if part == index]
            ledger["tensors"][name] = len(inside)
            # The rule sets the ratio between parts, so a slow group for a body must not add to it.
            top = max(inside, default=(False, 0.0))[1] / clock.first_lr if several else 1.0
            ledger["top_share"][name] = min(top, 1.0) or 1.0
            store(ledger, name, state)
        ledger["admitted"] = ledger["turn"] = int(clock.step)

    def _is_large(self) -> bool:
        training = [w for w, _ in self._members() if w.requires_grad or w.grad is not None]
        return sum(weight.numel() for weight in training) > LARGE

    def _members(self) -> list[tuple[Tensor, Group]]:
        return [(param, group) for group in self.param_groups for param in group["params"]]

    def _new_buffers(self, param: Tensor, group: Group, large: bool, average: bool) -> Buffers:
        buffers = {**self._direction.buffers(param, group), **self._rule.buffers(param, large)}
        return {**buffers, **new_average(param)} if average else buffers

    def state_dict(self) -> StateDict:
        """As in torch. What the parameters share is saved by name, as plain Python numbers."""

        def tidy(_: Optimizer, saved: StateDict) -> None:
            saved["param_groups"][0][KEY] = saved_form(self._ledger(), self._rule)
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            for (param, _group), key in zip(self._members(), keys, strict=True):
                state = saved["state"].get(key)
                if state and is_flat_shard(param):
                    # FSDP1 can gather only tensors that are shaped as their parameter is.
                    saved["state"][key] = {k: v for k, v in state.items() if k not in SAMPLED}

        with self.register_state_dict_post_hook(tidy, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads a state of this class, rule and model; any other raises and changes nothing.

        Saved settings replace the constructor's, as in torch, but for a given `total_steps` or
        `pretrained`.
        """
        restored: dict[Tensor, Buffers] = {}

        # As hooks, so that a user's own hooks run before the first and after the second.
        def check(_: Optimizer, saved: StateDict) -> StateDict:
            require_match(saved["param_groups"], self.name, self._rule.name)
            first, *others = saved["param_groups"]
            states = {key: dict(state) for key, state in saved["state"].items()}
            first = {**first, KEY: upgrade(first[KEY], states.values(), self._rule)}
            saved = {**saved, "state": states, "param_groups": [first, *others]}
            restored.update(self._restore(saved))
            return {**saved, "state": {}}  # torch would cast it to the weights' dtype

        def install(_: Optimizer) -> None:
            self.state.update(restored)
            ledger = self.param_groups[0][KEY]
            given = {k: v for k, v in asdict(self._rule).items() if isinstance(v, bool)}
            # Distributed checkpoints drop an empty dictionary.
            options = ledger.get("options", {})
            self._rule = replace(self._rule, **options | given)
            if options | given != options:  # so the weights are sorted anew
                for state in restored.values():
                    state.pop("part", None)
            ledger["options"] = asdict(self._rule)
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
            large = _is_thinned(param, old) if "anchor" in old else self._is_large()
            new = self._new_buffers(param, group, large, groups[0][KEY]["average"])
            tensors = {name: value for name, value in old.items() if name != "part"}
            found, wanted = ({k: tuple(v.shape) for k, v in s.items()} for s in (tensors, new))
            if {k: wanted[k] for k in SAMPLED if k in wanted} | found != wanted:
                raise ValueError(
                    f"this state is from another model: parameter {key} has {found}, not {wanted}"
                )
            restored[param] = new | old | {k: new[k].copy_(v) for k, v in tensors.items()}
        return restored

    def __repr__(self) -> str:
        return report.words(self.param_groups, self._ledger(), self._rule)

    def __getstate__(self) -> dict[str, Any]:
        ours = {name: getattr(self, name) for name in ("_rule", "_direction", "_options", "_names")}
        return {**super().__getstate__(), **ours}


def _is_thinned(param: Tensor, state: Buffers) -> bool:
    return "anchor" in state and state["anchor"].shape != param.shape
