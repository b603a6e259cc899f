"""A rule around a direction, as a `torch.optim.Optimizer`. One step is all in this file."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple, Self, Unpack, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from adlr import notices, report, schedule
from adlr.averaging import update_averages
from adlr.directions import Direction
from adlr.options import DEFAULT_LR, Options, checked_options, require_valid_group
from adlr.rules import Rule, Run
from adlr.state.keeper import OPTIMIZERS, Keeper
from adlr.state.shared import SharedState, active_parts, load, move, run_of, store
from adlr.tensors import hardware, shards
from adlr.tensors.buckets import Bucket, Group, device_of, gather
from adlr.tensors.reductions import squared_gradient
from adlr.tensors.scalars import Flag, Scalar, minimum, ratio, read, where


class Assignment(NamedTuple):
    """A bucket of parameters, which moves at a share of the rate of the rule's `part`."""

    bucket: Bucket
    part: str
    share: Scalar


class RuleOptimizer(Optimizer):
    """A rule finds the rates, and a direction moves the weights by them."""

    name: str
    _names: Mapping[Tensor, str] = {}  # of the parameters, if a module was given

    def __new__(cls, *_: Any, **__: Any) -> Self:
        optimizer = super().__new__(cls)  # here, since a copy skips `__init__`
        OPTIMIZERS[id(optimizer)] = optimizer
        return optimizer

    def __init__(
        self,
        params: nn.Module | ParamsT,
        defaults: dict[str, Any],
        rule: Rule,
        direction: Direction,
        **options: Unpack[Options],
    ) -> None:
        self._keeper = Keeper(self.name, rule, direction, checked_options(self.name, options))
        self._said: set[str] = set()
        if isinstance(params, nn.Module):
            self._names = {param: name for name, param in params.named_parameters()}
            params = self._groups_of(params)
        self._take_groups(params, defaults)
        self._keeper.begin(self.param_groups)
        if not rule.starts_at_lr:
            notices.say_lr_is_no_rate(self.param_groups, self._usual_lr(), self._said)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step[Loss](self, closure: Callable[[], Loss]) -> Loss: ...
    def step[Loss](self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Takes one step, unless a gradient is not finite or all of them are zero."""
        return self._step(closure)

    def _step[Loss](self, closure: Callable[[], Loss] | None) -> Loss | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        keeper = self._keeper
        shared = keeper.prepare(self)  # first, since the compiler keeps what it has once read
        groups, device = self.param_groups, device_of(self.param_groups)
        with torch.no_grad(), hardware.without_autocast(device):
            while not self._take_step(shared, device):
                keeper.admit(self)
        notices.review(groups, shared, keeper.rule, self._names, self._said)
        return loss

    def _take_step(self, shared: SharedState, device: torch.device) -> bool:
        """Returns False, having changed nothing, if any rank has parameters to admit first."""
        keeper, groups = self._keeper, self.param_groups
        rule, direction = keeper.rule, keeper.direction
        buckets = gather(
            groups, self.state, keeper.signatures, keeper.parts, direction.takes_sparse
        )
        if not (buckets or keeper.shard_group):  # a rank with no gradient must still join the rest
            return buckets is not None

        on_host = self._computes_on_host(shared, device)
        before = load(shared, "clock", rule, on_host)
        states = {part: load(shared, part, rule, on_host) for part in active_parts(shared, rule)}
        lrs = schedule.read_lrs(groups, None if on_host else device)
        clock, level = schedule.tick(before, groups, lrs, shared["total_steps"])
        assignments = []
        for bucket in buckets or []:
            part = rule.parts[bucket.part]
            share = ratio(lrs[bucket.group_index], level * shared["top_share"][part])
            assignments.append(Assignment(bucket, part, minimum(1.0, share)))

        # A recorded step runs no Python when it is replayed, so it always measures, then masks.
        recorded = hardware.is_recorded(device)
        step = clock.step if recorded else shared["host_step"] + 1
        due = shared["adapt"] and rule.due(step - shared["admitted"], direction)
        sums = self._measure(assignments, list(states), due, buckets is None, device, on_host)
        if sums is None:
            return False

        checksum = sum([number for numbers in sums.values() for number in numbers])
        finite = (-math.inf < checksum) & (checksum < math.inf)
        valid = finite & (sum([squared for squared, *_ in sums.values()]) > 0)
        if valid is not True:
            store(shared, "clock", schedule.count_skip(before, finite))
        if valid is False:
            direction.stand_still([item.bucket for item in assignments], level)
            return True
        store(shared, "clock", clock, valid)
        if not recorded:
            shared["host_step"] += 1

        run = run_of(shared, clock, direction, groups)
        rates = {}
        for part, old in states.items():
            own = [item.bucket for item in assignments if item.part == part]
            new = self._adapt(shared, part, old, own, sums[part], run, due, valid, on_host)
            rates[part] = run.applied(rule.rate(old if rule.moves_after_step else new, clock))

        direction.apply([(m.bucket, rates[m.part] * m.share) for m in assignments], valid)
        for item in assignments if shared["average"] else []:
            update_averages(item.bucket, clock.step - shared["averaged_since"], valid)
        return True

    def _computes_on_host(self, shared: SharedState, device: torch.device) -> bool:
        """Whether this step's numbers are Python floats, or else tensors on the device."""
        keeper = self._keeper
        if keeper.shard_group or not keeper.direction.can_mask or hardware.can_read(device):
            return True
        if torch.compiler.is_compiling():
            return False
        move(shared, keeper.rule, device)
        return shared["host_step"] == 0  # so that only a step that is taken ends the start

    def _measure(
        self,
        assignments: list[Assignment],
        parts: list[str],
        due: Flag,
        unready: bool,
        device: torch.device,
        on_host: bool,
    ) -> dict[str, list[Scalar]] | None:
        """Each part's squared gradient and, if due, the rule's sums, over all ranks."""
        rule, shard_group = self._keeper.rule, self._keeper.shard_group
        width = 1 if due is False else 1 + rule.sums
        length = width * len(parts)
        terms = [shards.Term(None, length, torch.ones(1))] if unready else []
        for bucket, part, share in assignments:
            sums = squared_gradient(bucket)
            if due is not False:
                sums = torch.cat([sums, rule.measure(bucket, share, self._keeper.direction)])
            terms.append(shards.Term(bucket.params[0], width * parts.index(part), sums))
        totals = read(shards.total(terms, length + bool(shard_group), device, shard_group), on_host)
        if shard_group and totals.pop():
            return None
        return {part: totals[width * i : width * (i + 1)] for i, part in enumerate(parts)}

    def _adapt(
        self,
        shared: SharedState,
        part: str,
        state: Any,
        buckets: list[Bucket],
        sums: list[Scalar],
        run: Run,
        due: Flag,
        valid: Flag,
        on_host: bool,
    ) -> Any:
        """Moves one part's rate, and returns its new state."""
        rule, (squared, *measured) = self._keeper.rule, sums
        moving = valid & (squared > 0)  # a part that is frozen again keeps its rate
        new = state
        if due is not False:
            new = rule.advance(state, measured, run)
            new = new._replace(rate=minimum(new.rate, run.max_lr))
            for bucket in buckets:
                rule.remember(bucket, new, self._keeper.direction, moving & due)
            if due is not True:
                new = rule.State(*[where(due, a, b) for a, b in zip(new, state, strict=True)])
        store(shared, part, rule.pace(new, squared, run), moving)
        return load(shared, part, rule, on_host)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._enrol(param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    def state_dict(self) -> StateDict:
        """As in torch. What the parameters share is saved by name, as plain Python numbers."""
        self._keeper.prepare_saving(self)
        with self.register_state_dict_post_hook(self._keeper.finish_saving, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads a state of this class, rule and model, or of the plain optimizer that it replaces.

        Any other raises and changes nothing. The options that the constructor was given win over
        the saved ones; the groups' settings are loaded, as in torch.
        """
        # As hooks, so that a user's own hooks run before the first and after the second.
        check, install = self._keeper.loading_hooks()
        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _groups_of(self, model: nn.Module) -> ParamsT:
        return model.parameters()

    def _take_groups(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)

    def _usual_lr(self) -> object:
        """The `lr` of a user who gave none."""
        return DEFAULT_LR

    def _enrol(self, group: Group) -> None:
        keeper = self._keeper
        require_valid_group(
            group, {"rule": keeper.rule.name, **asdict(keeper.rule)}, keeper.options
        )
        schedule.note_first_lr(group)

    def __repr__(self) -> str:
        groups = self.param_groups
        return report.words(groups, self._keeper.shared(groups), self._keeper.rule)

    def __getstate__(self) -> dict[str, Any]:
        ours = {name: getattr(self, name) for name in ("name", "_keeper", "_names", "_said")}
        return {**super().__getstate__(), **ours}
