"""Gives new weights their parts, and begins each part that has gained some."""

from itertools import chain

import torch.distributed as dist
from torch import Tensor

from adlr.rules.drift import heads, leaps, size, survey
from adlr.rules.drift.state import DriftState, begin
from adlr.rules.drift.survey import FRESH, Facts, Shape
from adlr.tensors.matrices import is_matrix
from adlr.tensors.shards import from_every_rank

PARTS = (*survey.PARTS, *heads.LEADERS)


def admit(
    members: dict[Tensor, int | None],
    frozen: list[Tensor],
    before: list[DriftState],
    orthogonal: set[Tensor],
    pretrained: bool | None,
    adapting: bool,
    group: dist.ProcessGroup | None,
) -> tuple[list[int], list[DriftState]]:
    own = (
        survey.examine({w: _kind_of(part) for w, part in members.items()}, orthogonal),
        [heads.examine(w, w.grad if part is None else None) for w, part in members.items()],
        list(members.values()),
        [tuple(w.shape) for w in frozen if is_matrix(w)],
    )
    ranks = from_every_rank([own], group)
    everyone, outputs, known, shapes = ([*chain(*lists)] for lists in zip(*ranks, strict=True))
    kinds = survey.sort(everyone, pretrained)
    softmax = all(pushes.cancelling for pushes in outputs)
    begun = _begin_kinds(everyone, kinds, shapes, before, adapting, softmax)

    parts = [PARTS[kinds[f] if p is None else p] for f, p in zip(everyone, known, strict=True)]
    if not survey.lone_outputs(everyone):
        parts = heads.split_off(parts, [i for i in heads.find(outputs) if known[i] is None])
    for head, leader in heads.LEADERS.items():
        if head in parts and leader in begun:
            begun[leader] = begun[leader]._replace(has_heads=1.0)
            weights = [f for f, part in zip(everyone, parts, strict=True) if part == head]
            if not size.is_apart(before[PARTS.index(head)]) or any(f.part is None for f in weights):
                begun[head] = size.begin_head(weights)

    # A rate with no weights behind it was handed over.
    old = 0.0 if any(state.weights for state in before) else before[0].rate
    after = [DriftState(peak_factor=1.0)] * len(before) if old else list(before)
    for name, state in begun.items():
        index = PARTS.index(name)
        handed = {"rate": old, "handed_over": old, "warmed": 1.0} if old else {}
        after[index] = state._replace(peak_factor=after[index].peak_factor, **handed)
    first = sum(len(facts) for facts, *_ in ranks[: group.rank() if group else 0])
    return [PARTS.index(part) for part in parts[first : first + len(members)]], after


def _kind_of(part: int | None) -> int | None:
    """A head counts among the weights that it was split off from."""
    return None if part is None else PARTS.index(heads.LEADERS.get(PARTS[part], PARTS[part]))


def _begin_kinds(
    everyone: list[Facts],
    kinds: dict[Facts, int],
    frozen: list[Shape],
    before: list[DriftState],
    adapting: bool,
    softmax: bool,
) -> dict[str, DriftState]:
    gentle = not any(facts.matrix and kind == FRESH for facts, kind in kinds.items())
    body = survey.body(everyone, kinds, frozen)
    extents = {
        kind: survey.extent([facts for facts in everyone if kinds[facts] == kind], kind, frozen)
        for kind in {*kinds.values()}
    }
    gained = {kind for facts, kind in kinds.items() if facts.part is None}
    begun = {}
    # A layer that was alone begins afresh, since its jitter now reaches other weights.
    for kind in gained | {kind for kind in extents if before[kind].outputs}:
        careful = any(e.repeated for e in extents.values()) if kind == FRESH else gentle
        state = begin(kind, extents[kind], careful, kind == body, adapting)
        if extents.keys() == {FRESH} and (outputs := survey.lone_outputs(everyone)):
            state = size.begin_alone(state, outputs)
            state = state if softmax else leaps.allow(state)
        begun[PARTS[kind]] = state
    return begun
