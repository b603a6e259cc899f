"""`drift` with one mechanism taken out at a time, as patches that last for one step."""

import math
from unittest import mock

import torch

import adlr
from adlr.rules.drift import admission, chase, far, heads, steepness, steering, survey, tuned
from adlr.rules.drift.state import begin


def _constants(**values):
    return lambda: mock.patch.multiple(tuned, **values)


def _start(**fields):
    return lambda: mock.patch.object(admission, "begin", lambda *a: begin(*a)._replace(**fields))


def _seen_by(name, **fields):
    """Changes what one function of the steering sees, since other mechanisms share its numbers."""
    function = getattr(steering, name)
    return lambda: mock.patch.object(
        steering, name, lambda state, *rest: function(state._replace(**fields), *rest)
    )


def _never_gentle():
    return mock.patch.object(admission, "begin", lambda p, e, _, *rest: begin(p, e, False, *rest))


def _forgetful():
    observe = chase.observe
    return mock.patch.object(chase, "observe", lambda *a: observe(*a)._replace(chase=0.0))


def _one_part():
    sort = survey.sort

    def majority_for_all(everyone, pretrained):
        parts = sort(everyone, pretrained)
        return dict.fromkeys(parts, max(parts.values(), key=list(parts.values()).count))

    return mock.patch.object(survey, "sort", majority_for_all)


WITHOUT = {
    "signal": _constants(GAIN=0.0),
    "slack": _constants(SLACK=0.0),
    "dying": _constants(DYING=0.0),
    "chase": _constants(CHASE=(2.0, 3.0)),
    "lasting-chase": _forgetful,
    "floor": _seen_by("advance", relative_floor=0.0),
    "warm-up": _start(warmed=1.0),
    "top": _constants(TOP=1e9),
    "reach": _constants(REACH=dict.fromkeys(tuned.REACH, 1e9)),
    "damping": _start(damped=0.0),
    "growth": _seen_by("_bounded", fresh=0.0),
    "gentleness": _never_gentle,
    "table-rate": lambda: mock.patch.object(survey, "TABLE_SIZE", math.inf),
    "head-rate": _one_part,
    "travel": _constants(STRAIGHT=math.inf),
    "building": lambda: mock.patch.object(far, "_signal_builds", return_value=False),
    "leaps": lambda: mock.patch.object(steepness, "is_even", return_value=False),
    "surges": _constants(SURGE=math.inf),
    "heads": lambda: mock.patch.object(heads, "find", return_value=[]),
    "search": lambda: mock.patch.object(survey, "lone_outputs", return_value=0),
}


class Without(adlr.AdLRAdamW):
    def __init__(self, params, mechanism, **options):
        super().__init__(params, **options)
        self.patch = WITHOUT[mechanism]

    def step(self):
        with self.patch():
            super().step()


class InBfloat16(adlr.AdLRAdamW):
    def __init__(self, params, **options):
        super().__init__(torch.nn.ParameterList(params).bfloat16().parameters(), **options)
