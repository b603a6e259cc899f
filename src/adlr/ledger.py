"""The state that all parameters share, and its saved format.

It lives in `param_groups[0]["adlr"]`. Anywhere in `state` it would be cast to the weights' dtype
on loading, or break distributed checkpoints.
"""

from typing import Any, TypedDict

from torch import Tensor

KEY = "adlr"
FORMAT = 1


class Ledger(TypedDict):
    format: int
    optimizer: str
    rule: str
    options: dict[str, Any]  # the rule's
    total_steps: int | None
    min_lr: float
    max_lr: float
    average: bool
    adapt: bool
    turn: int  # the host's count of steps: it times measurements without a read from the GPU
    clock: Tensor  # float64: the fields of `schedule.Clock`
    numbers: Tensor  # float64: the fields of the rule's state


def require_match(saved_groups: list[dict[str, Any]], optimizer: str, rule: str) -> None:
    saved = saved_groups[0].get(KEY) if saved_groups else None
    if saved is None:
        raise ValueError(f"this state was not saved by an adlr optimizer, so not by {optimizer}")
    if saved["format"] != FORMAT:
        raise ValueError(
            f"this state has format {saved['format']}, and this version of adlr reads "
            f"format {FORMAT}: upgrade adlr"
        )
    if (saved["optimizer"], saved["rule"]) != (optimizer, rule):
        raise ValueError(
            f"this state is from {saved['optimizer']} with the {saved['rule']} rule, "
            f"not from {optimizer} with the {rule} rule"
        )
