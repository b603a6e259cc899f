"""Keeps an optimizer's state in step with its parameters, through changes, saving and loading."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from adlr import notices
from adlr.averaging import AVERAGE, new_average
from adlr.directions import Direction
from adlr.options import require_supported
from adlr.rules import Rule
from adlr.schedule import FIRST_LR, announced_lr, note_first_lr
from adlr.state import best
from adlr.state.migration import from_plain_optimizer, upgrade
from adlr.state.roster import Roster, signature
from adlr.state.shared import (
    KEY,
    SharedState,
    load,
    new_shared_state,
    override,
    require_match,
    saved_form,
    store,
)
from adlr.tensors import shards
from adlr.tensors.buckets import PART, Buffers, Group, members
from adlr.tensors.hardware import Delivery, is_capturing
from adlr.tensors.matrices import is_matrix
from adlr.tensors.rounding import ROUNDING_ERROR, new_rounding_error

# By id, since torch 2.11 can hand only constants to a function that runs during tracing.
OPTIMIZERS: WeakValueDictionary[int, Any] = WeakValueDictionary()


class Keeper:
    _unlisted: Sequence[Tensor] = ()  # the shapes of frozen weights that no group holds

    def __init__(
        self, name: str, rule: Rule, direction: Direction, options: dict[str, Any]
    ) -> None:
        self.name, self.rule, self.direction, self.options = name, rule, direction, options
        self.shard_group: dist.ProcessGroup | None = options.get("shard_group")
        self.roster = Roster()
        self.unread: Delivery | None = None  # the last step's sums, if it did not wait for them
        self._given_to_rule = {k: v for k, v in asdict(rule).items() if isinstance(v, bool)}
        self._admission_due = True

    def begin(self, groups: list[Group]) -> None:
        if not (first_lr := max(group[FIRST_LR] for group in groups)):
            raise ValueError("lr must be above 0 in at least one group")
        self._shared = groups[0][KEY] = new_shared_state(self.name, self.rule, first_lr)
        override(self._shared, self.options, self.rule)

    def shared(self, groups: list[Group]) -> SharedState:
        """The state that all parameters share. It outlives the group that it is kept in."""
        self.catch_up()
        found = groups[0].setdefault(KEY, self._shared)
        if found is not self._shared:  # it was loaded, which ZeRO does without `load_state_dict`
            require_match(found, self.name, self.rule.name)
            self._adopt(groups, upgrade(found, self.rule))
        return self._shared

    def catch_up(self) -> None:
        """Takes in the last step's sums, if they were still on their way."""
        if unread := self.unread:
            self.unread = None
            unread.receive()

    def _adopt(self, groups: list[Group], shared: SharedState) -> None:
        saved = shared.get("options", {})  # distributed checkpoints drop an empty dictionary
        self.rule = replace(self.rule, **saved | self._given_to_rule)
        shared["sort_anew"] |= saved | self._given_to_rule != saved
        shared["options"] = asdict(self.rule)
        override(shared, self.options, self.rule)
        # In place, since ZeRO puts this dictionary back before every step.
        self._shared = groups[0][KEY]
        groups[0][KEY].clear()
        self._shared.update(shared)
        for group in groups:
            note_first_lr(group)
        self.roster.signatures = {param: signature(param) for param, _ in members(groups)}
        self.roster.parts, self._admission_due = {}, True
        self.roster.forget()

    def prepare(self, optimizer: Optimizer) -> SharedState:
        """Called before each step."""
        if torch.compiler.is_compiling():
            from adlr.tracing import admit_for_real

            admit_for_real(id(optimizer))
            shared: SharedState = optimizer.param_groups[0][KEY]
            return shared
        if is_capturing() and not isinstance(self._shared["numbers"]["clock"], Tensor):
            raise RuntimeError(
                "to capture this step in a CUDA graph, pass capturable=True and take one step first"
            )
        shared = self.shared(optimizer.param_groups)
        if self._admission_due or shared["host_step"] == 0:
            self.admit(optimizer)
        return shared

    @torch.no_grad()
    def admit(self, optimizer: Optimizer) -> None:
        """Gives state that fits, and a part, to each parameter that trains.

        Until a step is taken all count as new, since weights are often loaded late.
        """
        groups, states = optimizer.param_groups, optimizer.state
        shared = self.shared(groups)
        # All at once, since distributed checkpoints want state for every trainable parameter.
        training = {
            param: group
            for param, group in members(groups)
            if param.requires_grad or param.grad is not None or PART in states.get(param, {})
        }
        self.shard_group = shards.partitioning_group() or self.shard_group
        require_supported(training, self.shard_group)
        weights = sum(shards.from_every_rank([sum(w.numel() for w in training)], self.shard_group))
        begun = load(shared, "clock", self.rule).step > 0
        everything = not begun or self._admission_due or weights != shared["weights"]
        shared["weights"] = weights
        if shared["best"]["loss"] < math.inf:
            # A parameter that only joins now has not changed since, and needs no earlier copy.
            earlier = [param for param in training if PART in states.get(param, {})]
            whole = all(best.has_copy(param, states[param]) for param in earlier)
            if not all(shards.from_every_rank([whole], self.shard_group)):
                self.forget_best(shared)
                notices.say_best_is_gone()
        for param, group in training.items():
            known, now = self.roster.signatures.get(param), signature(param)
            sorted_before = param in self.roster.parts and PART in states[param]
            if everything or known != now or not sorted_before:
                resized = known is not None and known[0] != now[0]
                self._refit(param, group, states[param], shared, begun, resized)
                self.roster.signatures[param] = now
        self._admission_due = shared["sort_anew"] = False
        self.roster.forget()
        self._assign_parts(optimizer, training, shared)

    def note_frozen(self, weights: Iterable[Tensor], groups: list[Group]) -> None:
        """Shows the rule the rest of a model, of which the groups hold only what trains."""
        listed = {param for param, _ in members(groups)}
        shapes = [w.shape for w in weights if not (w.requires_grad or w in listed)]
        self._unlisted = [torch.empty(shape, device="meta") for shape in shapes]

    def switch_on(self, shared: SharedState, option: Literal["average", "keep_best"]) -> None:
        """As if the constructor had been given it. Its buffers come with the next admission."""
        if not shared[option]:
            self.options[option] = self._admission_due = True
            override(shared, self.options, self.rule)

    def forget_best(self, shared: SharedState) -> None:
        shared["best"] = best.none_yet()
        store(shared, "clock", load(shared, "clock", self.rule)._replace(plateau=1.0))

    def _refit(
        self,
        param: Tensor,
        group: Group,
        state: Buffers,
        shared: SharedState,
        begun: bool,
        resized: bool,
    ) -> None:
        if resized:
            state.clear()
        stale = [] if shared["average"] else [AVERAGE]
        stale += [PART] if shared["sort_anew"] else []
        for name in stale if begun else {*self.own_names()} - {best.WEIGHTS}:
            state.pop(name, None)
        if ROUNDING_ERROR in state and param.element_size() > 2:
            del state[ROUNDING_ERROR]
        for buffers in self._new_buffers(param, group, state, shared):
            if not _fits(state, buffers):
                state.update(buffers)
            else:  # those that are right stay in place, since a CUDA graph may write to them
                moved = {k: v for k, v in buffers.items() if _layout(v) != _layout(state[k])}
                state.update(_filled(moved, state))

    def own_names(self) -> tuple[str, ...]:
        """The keys in a parameter's state that are not the direction's."""
        return (PART, AVERAGE, best.WEIGHTS, ROUNDING_ERROR, *self.rule.buffer_names)

    def _new_buffers(
        self, param: Tensor, group: Group, old: Buffers, shared: SharedState
    ) -> Iterator[Buffers]:
        """Sets of buffers, each of which is kept or begun anew as a whole."""
        yield self.direction.buffers(param, group, old)
        yield self.rule.buffers(param, shared["weights"])
        yield new_rounding_error(param)
        yield new_average(param) if shared["average"] else {}
        yield best.new_copy(param) if shared["keep_best"] else {}

    def _assign_parts(
        self, optimizer: Optimizer, training: dict[Tensor, Group], shared: SharedState
    ) -> None:
        rule, shard_group, states = self.rule, self.shard_group, optimizer.state
        known = {w: int(states[w][PART]) if PART in states[w] else None for w in training}
        self.roster.parts = {param: part for param, part in known.items() if part is not None}
        if not any(shards.from_every_rank([None in known.values()], shard_group)):
            return
        clock = load(shared, "clock", rule)
        before = [
            load(shared, name, rule) if clock.step else rule.start(clock.first_lr)
            for name in rule.parts
        ]
        orthogonal = {w for w, group in training.items() if self.direction.orthogonalises(w, group)}
        frozen = [w for w, _ in members(optimizer.param_groups) if w not in training]
        frozen += self._unlisted
        parts, after = rule.admit(known, frozen, before, orthogonal, shared["adapt"], shard_group)
        own = []
        for (param, group), part in zip(training.items(), parts, strict=True):
            self.roster.parts[param], states[param][PART] = part, torch.tensor(part)
            own.append((rule.parts[part], is_matrix(param), float(announced_lr(group))))
        everyone = shards.from_every_rank(own, shard_group)
        led = {name: rule.leaders.get(name, name) for name in rule.parts}
        several = len({led[part] for part, _, _ in everyone}) > 1
        fastest = max(float(announced_lr(group)) for group in optimizer.param_groups)
        for name, state in zip(rule.parts, after, strict=True):
            shared["tensors"][name] = sum(part == name for part, _, _ in everyone)
            kin = led[name], rule.split_from.get(name)
            inside = [(matrix, lr) for part, matrix, lr in everyone if led[part] in kin]
            # The rule sets the ratio between parts, so a slow group for a body must not add to it.
            top = max(inside, default=(False, 0.0))[1]
            shared["top_share"][name] = top / fastest if several and top else 1.0
            store(shared, name, state)
        shared["admitted"] = shared["host_step"] = int(clock.step)

    def prepare_saving(self, optimizer: Optimizer) -> None:
        # Adagrad has state from the start, so distributed checkpoints take no step to see ours.
        shared = self.shared(optimizer.param_groups)
        if optimizer.state and not (shared["weights"] or shared["host_step"] or self.shard_group):
            self.admit(optimizer)
        present = {param for param, _ in members(optimizer.param_groups)}
        for param in [key for key in optimizer.state if isinstance(key, Tensor)]:
            shape = self.roster.signatures.get(param, signature(param))[0]
            if param not in present or shape != param.shape:
                del optimizer.state[param]
                self.roster.signatures.pop(param, None)
                self.roster.parts.pop(param, None)

    def finish_saving(self, optimizer: Optimizer, saved: StateDict) -> None:
        shared = self.shared(optimizer.param_groups)
        self.direction.save(saved)
        for group in saved["param_groups"]:
            group.pop(KEY, None)
        saved["param_groups"][0][KEY] = saved_form(shared, self.rule)
        for param, key, _ in _saved_members(optimizer, saved):
            if shards.is_flat_shard(param) and (state := saved["state"].get(key)):
                # FSDP1 can gather only tensors that are shaped as their parameter is.
                saved["state"][key] = {k: v for k, v in state.items() if k not in self.rule.sampled}

    def loading_hooks(
        self,
    ) -> tuple[Callable[[Optimizer, StateDict], StateDict], Callable[[Optimizer], None]]:
        """The first refuses a state or copies it, and the second puts the copies in place."""
        copies: dict[Tensor, Buffers] = {}

        def check(optimizer: Optimizer, saved: StateDict) -> StateDict:
            first, *others = saved.get("param_groups") or [{}]
            shared = first.get(KEY) or from_plain_optimizer(
                saved, optimizer.defaults, self.name, self.rule
            )
            require_match(shared, self.name, self.rule.name)
            if KEY not in first:
                self._require_same_kind(saved)
            shared = upgrade(shared, self.rule)
            saved = {**saved, "param_groups": [{**first, KEY: shared}, *others]}
            copies.update(self._copies(optimizer, saved, shared))
            self.direction.load(saved)
            return {**saved, "state": {}}  # torch would cast it to the weights' dtype

        def install(optimizer: Optimizer) -> None:
            for param, state in copies.items():
                optimizer.state[param].update(state)
            self.shared(optimizer.param_groups)

        return check, install

    def _require_same_kind(self, saved: StateDict) -> None:
        """Other optimizers have settings of the same names, but keep other things."""
        for key, group in members(saved["param_groups"]):
            theirs = {k for k, v in saved["state"].get(key, {}).items() if v is not None}
            if ours := self.direction.buffers(torch.empty(0), group, {}).keys():
                coupled = group.get("decoupled_weight_decay") is False and group["weight_decay"]
                if coupled or (theirs and theirs != ours):
                    raise ValueError(
                        f"this state is not from the optimizer that {self.name} replaces"
                    )

    @torch.no_grad()
    def _copies(
        self, optimizer: Optimizer, saved: StateDict, shared: SharedState
    ) -> dict[Tensor, Buffers]:
        """The saved buffers, with the device, dtype and layout that a step expects."""
        theirs, ours = (
            [len(group["params"]) for group in groups]
            for groups in (saved["param_groups"], optimizer.param_groups)
        )
        if theirs != ours:
            raise ValueError(
                f"this state is from another model: its groups hold {theirs} parameters, not {ours}"
            )
        copies = {}
        for param, key, group in _saved_members(optimizer, saved):
            if not (old := saved["state"].get(key)):
                continue
            state = copies[param] = {PART: torch.tensor(int(old[PART]))} if PART in old else {}
            for buffers in self._new_buffers(param, group, old, shared):
                if _fits(old, buffers):
                    state.update(_filled(buffers, old))
                elif all(isinstance(old.get(name), Tensor) for name in buffers):
                    found, wanted = (
                        {k: tuple(s[k].shape) for k in buffers} for s in (old, buffers)
                    )
                    raise ValueError(
                        f"this state is from another model: parameter {key} has {found}, "
                        f"not {wanted}"
                    )
        return copies


def _saved_members(optimizer: Optimizer, saved: StateDict) -> list[tuple[Tensor, Any, Group]]:
    """Each parameter, with its key and its group in a saved state."""
    keys, params = members(saved["param_groups"]), members(optimizer.param_groups)
    return [(param, *key) for (param, _), key in zip(params, keys, strict=True)]


def _fits(old: Buffers, new: Buffers) -> bool:
    return all(getattr(old.get(name), "shape", None) == new[name].shape for name in new)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.stride(), shards.placement(tensor)


def _filled(new: Buffers, old: Buffers) -> Buffers:
    return {name: buffer.copy_(old[name]) for name, buffer in new.items()}
