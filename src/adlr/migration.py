"""Saved state of earlier formats, brought up to date."""

from collections.abc import Iterable
from typing import Any

from adlr.batches import Buffers
from adlr.ledger import FORMAT, Ledger
from adlr.rules import Rule
from adlr.schedule import Clock

# Format 1 kept its numbers by position.
CLOCK_1 = "first_lr step peak_lr annealing scheduled factor applied skipped"
DRIFT_1 = "rate signal floor ceiling"


def upgrade(saved: Any, states: Iterable[Buffers], rule: Rule) -> Ledger:
    """The ledger in today's format. It takes out of `states` what has no use any more.

    The parameters have no parts afterwards, so they are admitted at the next step.
    """
    ledger: Ledger = saved.copy()
    if saved["format"] == FORMAT:
        return ledger
    clock = dict(zip(CLOCK_1.split(), saved["clock"].tolist(), strict=True))
    del clock["applied"], ledger["clock"]  # type: ignore[typeddict-item]
    numbers = saved["numbers"].tolist()
    if rule.name == "drift":
        old = dict(zip(DRIFT_1.split(), numbers, strict=False))
        rate = min(old["rate"], old["ceiling"])
        state = rule.State(rate, rate, old["signal"], peak_factor=1.0)
        ledger["options"] = {"pretrained": None}
        for buffers in states:
            buffers.pop("anchor", None)
    else:
        state = rule.State(*numbers)
    ledger["format"], ledger["admitted"] = FORMAT, 0
    ledger["tensors"] = dict.fromkeys(rule.parts, 0)
    ledger["top_share"] = dict.fromkeys(rule.parts, 1.0)
    ledger["numbers"] = {"clock": Clock(**clock)._asdict()}
    ledger["numbers"].update({part: state._asdict() for part in rule.parts})
    return ledger
