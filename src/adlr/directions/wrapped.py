"""Any `torch.optim.Optimizer` as a direction. It shares its groups and its state with ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import Optimizer, StateDict

from adlr.directions import Direction, History, Move
from adlr.tensors.buckets import Bucket, Group, members
from adlr.tensors.kernels import scale
from adlr.tensors.rounding import ROUNDING_ERROR
from adlr.tensors.scalars import Flag, Scalar

KNOWN_STEP_SIZES: dict[type, float | None] = {AdamW: 1.0, Adam: 1.0, SGD: None}


class Wrapped(Direction):
    takes_sparse = True

    def __init__(self, inner: Optimizer) -> None:
        self.inner = inner
        self.hidden_names: tuple[str, ...] = ()  # adlr's keys in the state
        self.step_size = KNOWN_STEP_SIZES.get(type(inner), 1.0)
        self.step_size_is_known = type(inner) in KNOWN_STEP_SIZES
        # bitsandbytes would look for a layer's weight at its first step, and find only a stand-in.
        getattr(inner, "check_overrides", lambda: None)()
        for param, state in inner.state.items():
            if _is_narrow(param):
                state.update(_widened(state, param))

    def can_mask(self) -> bool:
        """torch's fused Adam skips a step by `found_inf`. Its SGD would leave new state unset."""
        return self.adam_like and all(group["fused"] for group in self.inner.param_groups)

    def l2(self, group: Group) -> float:
        coupled = self.step_size_is_known and not group.get("decoupled_weight_decay")
        return float(group["weight_decay"]) if coupled else 0.0

    def momentum(self, group: Group) -> float:
        given = group.get("momentum"), (group.get("betas") or [None])[0], group.get("beta1")
        return float(next((beta for beta in given if beta and beta < 1), 0.0))

    def memory(self, group: Group) -> float:
        betas, gain = group.get("betas") or [], 1.0
        if len(betas) == 3:  # AdEMAMix adds `alpha` times a slow average to its steps
            gain += group.get("alpha", 0.0)
        elif len(betas) and not group.get("eps"):  # no second moment: the last beta is as Lion's
            gain = max(gain, (1 - betas[0]) / (1 - betas[-1]))
        return float(gain ** (1 / 3))

    def scale_history(self, bucket: Bucket, history: History) -> None:
        """Of an optimizer whose buffers are not known, only the newest gradient is in reach."""
        if self.step_size_is_known:
            super().scale_history(bucket, history)
        else:
            scale(bucket.local(bucket.grads), history.size)

    def apply(self, moves: list[Move], valid: Flag) -> None:
        """One step of the inner optimizer, or more if a group holds weights of several rates."""
        by_group: dict[int, dict[int, list[Move]]] = {}
        for move in sorted(moves, key=lambda move: move.bucket.part):
            parts = by_group.setdefault(move.bucket.group_index, {})
            parts.setdefault(move.bucket.part, []).append(move)
        passes = zip_longest(*[parts.values() for parts in by_group.values()], fillvalue=[])
        groups = self.inner.param_groups
        before, after = [dict(group) for group in groups], None
        for one_pass in passes:
            if after:  # some count their steps in the groups
                _overwrite(groups, before)
            self._step([move for own in one_pass for move in own], valid)
            after = after or [dict(group) for group in groups]
        _overwrite(groups, after or before)

    def mode(self) -> str | None:
        training = self.inner.param_groups[0].get("train_mode", True)
        return ("train" if training else "eval") if hasattr(self.inner, "eval") else None

    @torch.no_grad()
    def switch(self, mode: str) -> None:
        if action := getattr(self.inner, mode, None):
            with self._showing([param for param, _ in members(self.inner.param_groups)]):
                action()

    def stand_still(self, buckets: list[Bucket], lr: Scalar) -> None:
        """Distributed checkpoints take a step of nothing, to see the state that it creates."""
        if lr == 0 and not any(grad.any() for bucket in buckets for grad in bucket.grads):
            self._step([Move(bucket, 0.0) for bucket in buckets])

    def _step(self, moves: list[Move], valid: Flag = True) -> None:
        groups, asked = self.inner.param_groups, {move.bucket.group_index: move for move in moves}
        settings = [self._settings(group, asked.get(index)) for index, group in enumerate(groups)]
        users = [{k: group[k] for k in ours} for group, ours in zip(groups, settings, strict=True)]
        with self._showing([param for move in moves for param in move.bucket.params]):
            try:
                for group, ours in zip(groups, settings, strict=True):
                    group.update(ours)
                if isinstance(valid, Tensor):
                    vars(self.inner)["found_inf"] = (~valid).float()
                self.inner.step()
            finally:
                vars(self.inner).pop("found_inf", None)
                for group, theirs in zip(groups, users, strict=True):
                    group.update(theirs)

    def _settings(self, group: Group, move: Move | None) -> Group:
        """What stands in a group for one step, in place of the user's settings."""
        lr, rate = group["lr"], float(move.lr) if move else 0.0
        settings: Group = {"lr": torch.full_like(lr, rate) if isinstance(lr, Tensor) else rate}
        if move and self.adam_like:
            first, second = group["betas"]
            settings["betas"] = first * float(move.momentum_share), second
        if move and group.get("weight_decay") and not self.l2(group):
            settings["weight_decay"] = float(move.weight_decay)
        return settings

    @contextmanager
    def _showing(self, params: list[Tensor]) -> Iterator[None]:
        """Lets the inner optimizer see only these parameters' gradients, and new ones as new.

        Every parameter keeps its place in its group, by which bitsandbytes finds its settings.
        """
        groups = self.inner.param_groups
        everyone = [group["params"] for group in groups]
        shown = set(map(id, params))
        others = [(w, w.grad) for own in everyone for w in own if id(w) not in shown]
        with self._in_float32(params) as stand_ins, self._hiding_our_state():
            try:
                for group, own in zip(groups, everyone, strict=True) if stand_ins else []:
                    group["params"] = [stand_ins.get(param, param) for param in own]
                for param, _ in others:
                    param.grad = None
                yield
            finally:
                for group, own in zip(groups, everyone, strict=True):
                    group["params"] = own
                for param, grad in others:
                    param.grad = grad

    @contextmanager
    def _in_float32(self, params: list[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
        """For each parameter of 16 bits a float32 stand-in, to which no step is lost."""
        states, stand_ins = self.inner.state, {}
        narrow = [param for param in params if param.element_size() == 2]
        for param in [param for param in narrow if ROUNDING_ERROR in states.get(param, {})]:
            wide = stand_ins[param] = param.float().add_(states[param][ROUNDING_ERROR])
            wide.requires_grad_().grad = None if param.grad is None else param.grad.float()
            states[wide] = states.pop(param)
        try:
            yield stand_ins
        finally:
            for param, wide in stand_ins.items():
                states[param] = states.pop(wide)
                param.copy_(wide)
                states[param][ROUNDING_ERROR].copy_(wide - param)

    @contextmanager
    def _hiding_our_state(self) -> Iterator[None]:
        """An optimizer takes an empty state as the sign that a parameter is new to it.

        Once begun, torch's own leave other keys alone, which saves the time to hide them.
        """
        states, names = self.inner.state, set(self.hidden_names)
        tidy = type(self.inner).__module__.startswith("torch.optim")
        hidden = {
            param: {name: state.pop(name) for name in self.hidden_names if name in state}
            for param, state in states.items()
            if isinstance(param, Tensor) and (not tidy or state.keys() <= names)
        }
        try:
            yield
        finally:
            for param, ours in hidden.items():
                if taken := states[param].keys() & ours.keys():
                    raise ValueError(f"adlr and the wrapped optimizer both keep a {min(taken)!r}")
                states[param].update(ours)

    def save(self, saved: StateDict) -> None:
        theirs = self.inner.state_dict()
        for key, state in theirs.pop("state", {}).items():
            both = saved["state"].get(key, {}) if isinstance(state, dict) else {}
            ours = {name: both[name] for name in self.hidden_names if name in both}
            saved["state"][key] = {**state, **ours} if ours else state
        saved.update(theirs)

    def load(self, saved: StateDict) -> None:
        states = {key: self._theirs(state) for key, state in saved["state"].items()}
        states = {k: v for k, v in states.items() if not isinstance(v, dict) or v}
        with torch.optim.preserve_state_dtype_on_load(False):  # the weights' dtype may be another
            self.inner.load_state_dict({**saved, "state": states})
        keys, params = members(saved["param_groups"]), members(self.inner.param_groups)
        for (key, _), (param, _) in zip(keys, params, strict=True):
            if _is_narrow(param) and states.get(key):  # torch has cast it to the weights' dtype
                loaded = self.inner.state[param]
                loaded.update(
                    _widened({k: v for k, v in states[key].items() if k in loaded}, param)
                )
            elif isinstance(state := states.get(key), dict):
                _keep_dtypes(self.inner.state[param], state)

    def _theirs(self, state: Any) -> Any:
        if not isinstance(state, dict):
            return state
        return {name: value for name, value in state.items() if name not in self.hidden_names}


def _overwrite(groups: list[Group], contents: list[Group]) -> None:
    for group, content in zip(groups, contents, strict=True):
        group.clear()
        group.update(content)


def _is_narrow(param: Any) -> bool:
    return isinstance(param, Tensor) and param.element_size() == 2


def _keep_dtypes(loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """A state that was float64 already may hold float32 counters, such as NAdam's `mu_product`."""
    tensors = {name: value for name, value in saved.items() if isinstance(value, Tensor)}
    widened = [name for name in tensors if getattr(loaded.get(name), "dtype", None) == torch.double]
    if any(tensors[name].dtype == torch.double for name in widened):
        loaded.update({name: loaded[name].to(tensors[name].dtype) for name in widened})


def _widened(value: Any, param: Tensor) -> Any:
    """State for a float32 stand-in of this parameter."""
    if isinstance(value, dict):
        return {name: _widened(item, param) for name, item in value.items()}
    if isinstance(value, list):
        return [_widened(item, param) for item in value]
    if isinstance(value, Tensor) and value.ndim:
        narrow = value.dtype == param.dtype
        return value.to(param.device, torch.float32 if narrow else value.dtype)
    return value
