"""A rule around a direction, as a `torch.optim.Optimizer`. One step is all in this file."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from enum import Enum, auto
from typing import Any, NamedTuple, Self, Unpack, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from adlr import notices, report, schedule
from adlr.averaging import update_averages, weight_of_step
from adlr.directions import Direction, History, Move
from adlr.options import DEFAULT_LR, Options, checked_options, require_valid_group
from adlr.rules import Measurement, Rule, Run
from adlr.state.keeper import OPTIMIZERS, Keeper
from adlr.state.shared import SharedState, active_parts, load, move, run_of, store
from adlr.tensors import hardware, shards
from adlr.tensors.buckets import Bucket, Group, device_of
from adlr.tensors.reductions import squared_gradient
from adlr.tensors.scalars import Flag, Scalar, choose, magnitude, minimum, ratio, read, total, where


class Reading(Enum):
    """When the host reads a step's sums. Unless it does so at once, a flag skips a bad step."""

    AT_ONCE = auto()
    NEXT_STEP = auto()  # so that a GPU is not held up
    NEVER = auto()  # the rule's numbers are tensors on the device


class Assignment(NamedTuple):
    """A bucket of parameters, which moves at a share of the rate of the rule's `part`."""

    bucket: Bucket
    part: str
    share: Scalar


class Attempt(NamedTuple):
    """What is known of a step before its gradients are read."""

    rule: Rule
    before: schedule.Clock
    run: Run
    states: dict[str, Any]  # the rule's, by part
    following: dict[str, Tensor]  # whether these parts count and move as their leaders' weights
    due: Flag  # whether the rule measures


class Verdict(NamedTuple):
    """What the sums over the gradients make of a step."""

    finite: Flag
    valid: Flag  # finite, and not all zero
    sums: dict[str, list[Scalar]]  # by part: the squared gradient, then the rule's
    paced: dict[str, Any]  # the rule's states for this step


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
        notices.review(groups, shared, keeper.rule, bool(keeper.unread), self._names, self._said)
        return loss

    def _take_step(self, shared: SharedState, device: torch.device) -> bool:
        """Returns False, having changed nothing, if any rank has parameters to admit first."""
        keeper, groups = self._keeper, self.param_groups
        rule, direction = keeper.rule, keeper.direction
        # A recorded step runs no Python when it is replayed, so it always measures, then masks.
        recorded = hardware.is_recorded(device)
        reading = self._reading(shared, device, recorded)
        on_host = reading is not Reading.NEVER
        states, merged, following = active_parts(shared, rule, on_host)
        keeper.roster.merge({rule.parts.index(k): rule.parts.index(v) for k, v in merged.items()})
        buckets = keeper.roster.buckets(groups, self.state, direction.takes_sparse)
        if not (buckets or keeper.shard_group):  # a rank with no gradient must still join the rest
            return buckets is not None

        before = load(shared, "clock", rule, on_host)
        lrs = schedule.read_lrs(groups, None if on_host else device)
        clock, level = schedule.tick(before, groups, lrs, shared["total_steps"])
        step = clock.step if recorded else shared["host_step"] + 1
        attempt = Attempt(
            rule,
            before,
            run_of(shared, clock, direction, groups),
            states,
            following,
            shared["adapt"] and rule.due(step - shared["admitted"], states, direction),
        )
        assignments = []
        for bucket in buckets or []:
            part = rule.parts[bucket.part]
            share = ratio(lrs[bucket.group_index], level * shared["top_share"][part])
            assignments.append(Assignment(bucket, part, minimum(1.0, share)))

        totals, measurements = self._measure(attempt, assignments, buckets is None, device)
        numbers = read(totals, reading is Reading.AT_ONCE)
        if keeper.shard_group and numbers.pop():
            return False
        verdict = _judge(attempt, numbers)
        if reading is Reading.NEXT_STEP:
            keeper.unread = hardware.Delivery(
                totals, lambda late: _conclude(shared, attempt, _judge(attempt, late))
            )
        else:
            _conclude(shared, attempt, verdict, recorded)
        if (valid := verdict.valid) is False:
            direction.stand_still([item.bucket for item in assignments], level)
            return True

        for part, measurement in measurements:
            moving = valid if len(verdict.sums) == 1 else valid & (verdict.sums[part][0] > 0)
            measurement.remember(verdict.paced[part], moving & attempt.due)
        for part, paced in verdict.paced.items():
            kept = rule.history(paced)
            if isinstance(kept.size, Tensor) or kept.size < 1:  # as it seldom is
                kept = choose(valid, kept, History())
                for bucket in [item.bucket for item in assignments if item.part == part]:
                    direction.scale_history(bucket, kept)
        direction.apply(_moves(attempt, verdict, assignments), valid)
        if shared["average"]:
            age, anneals = clock.step - shared["averaged_since"], bool(shared["total_steps"])
            weight = where(valid, weight_of_step(age, clock.factor, anneals), 0.0)
            update_averages(buckets or [], groups, self.state, weight)
        if keeper.unread and before.streak:  # an error must find the gradients that caused it
            keeper.catch_up()
        return True

    def _reading(self, shared: SharedState, device: torch.device, recorded: bool) -> Reading:
        keeper = self._keeper
        if keeper.shard_group or not keeper.direction.can_mask():
            return Reading.AT_ONCE
        if torch.compiler.is_compiling():
            return Reading.NEVER
        if hardware.can_read(device) and not recorded:
            return Reading.AT_ONCE
        on_device = isinstance(shared["numbers"]["clock"], Tensor)
        if not (recorded or on_device or keeper.options.get("capturable")):
            return Reading.NEXT_STEP
        move(shared, keeper.rule, device)
        # Only a step that is really taken ends the start.
        return Reading.NEVER if recorded or shared["host_step"] else Reading.AT_ONCE

    def _measure(
        self, attempt: Attempt, assignments: list[Assignment], unready: bool, device: torch.device
    ) -> tuple[Tensor, list[tuple[str, Measurement]]]:
        """Each part's squared gradient and, if due, the rule's sums, over all ranks.

        Last, for shards of an explicit group, comes the number of ranks that are `unready`.
        """
        keeper, parts = self._keeper, list(attempt.states)
        width = 1 if attempt.due is False else 1 + keeper.rule.sums
        length = width * len(parts)
        terms = [shards.Term(None, length, torch.ones(1))] if unready else []
        measurements = []
        for bucket, part, share in assignments:
            offset = width * parts.index(part)
            terms.append(shards.Term(bucket.params[0], offset, squared_gradient(bucket)))
            for one in keeper.rule.measure(bucket, share, keeper.direction) if width > 1 else []:
                terms.append(shards.Term(one.split_as, offset + 1, one.sums))
                measurements.append((part, one))
        length += bool(keeper.shard_group)
        return shards.total(terms, length, device, keeper.shard_group), measurements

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
        self._keeper.catch_up()
        ours = {name: getattr(self, name) for name in ("name", "_keeper", "_names", "_said")}
        return {**super().__getstate__(), **ours}


def _judge(attempt: Attempt, numbers: Sequence[Scalar]) -> Verdict:
    rule, width = attempt.rule, len(numbers) // max(1, len(attempt.states))
    sums = {k: list(numbers[width * i : width * (i + 1)]) for i, k in enumerate(attempt.states)}
    finite = magnitude(total(numbers)) < math.inf
    valid = finite & (total(numbers[:: width or 1]) > 0)
    for part, follows in attempt.following.items():
        pairs = zip(sums[leader := rule.leaders[part]], sums[part], strict=True)
        sums[leader] = [theirs + follows * own for theirs, own in pairs]
    paced = {k: rule.pace(v, sums[k][0], attempt.run) for k, v in attempt.states.items()}
    for part, follows in attempt.following.items():
        paced[part] = choose(follows, paced[rule.leaders[part]], paced[part])
    return Verdict(finite, valid, sums, paced)


def _moves(attempt: Attempt, verdict: Verdict, assignments: list[Assignment]) -> list[Move]:
    rule, run, paced = attempt.rule, attempt.run, verdict.paced
    rates = {k: run.applied(rule.rate(v, run.clock)) for k, v in paced.items()}
    momenta = {k: rule.momentum_share(v, run) for k, v in paced.items()}
    decays: dict[str, Scalar] = dict.fromkeys(paced, 1.0)
    for part in [part for part in paced if part in rule.leaders]:  # within the user's bounds too
        lower = rule.rate(paced[part], run.clock) * rule.decay_share(paced[part])
        decays[part] = ratio(run.applied(lower), rates[part])
    return [Move(b, rates[k] * share, momenta[k], decays[k]) for b, k, share in assignments]


def _conclude(
    shared: SharedState, attempt: Attempt, verdict: Verdict, recorded: bool = False
) -> None:
    """Counts the step, and moves each part's rate for the next one."""
    rule, valid, due = attempt.rule, verdict.valid, attempt.due
    if valid is not True:
        store(shared, "clock", schedule.count_skip(attempt.before, verdict.finite))
    if valid is False:
        return
    store(shared, "clock", attempt.run.clock, valid)
    if not recorded:
        shared["host_step"] += 1
    for part, paced in verdict.paced.items():
        squared, *measured = verdict.sums[part]
        new = paced if due is False else rule.advance(paced, measured, attempt.run)
        if isinstance(due, Tensor):
            new = choose(due, new, paced)
        moved = valid & (squared > 0)  # a part frozen again keeps its rate
        follows = attempt.following.get(part)
        store(shared, part, new, moved if follows is None else moved & ~follows)
