"""The state that all parameters share, and its saved format.

It lives in `param_groups[0]["adlr"]`. Anywhere in `state` it would be cast to the weights' dtype
on loading, or break distributed checkpoints.
"""

from copy import deepcopy
from typing import Any, TypeAlias, TypedDict

import torch
from torch import Tensor

from adlr.rules import Rule
from adlr.scalars import Flag, read, write
from adlr.schedule import Clock

KEY = "adlr"
FORMAT = 2

# Python numbers by name. While a GPU or a compiled step works on them, one float64 tensor.
Numbers: TypeAlias = dict[str, float] | Tensor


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
    admitted: int  # the step after which parameters last joined
    tensors: dict[str, int]  # how many parameters each of the rule's parts has, on all ranks
    top_share: dict[str, float]  # of the largest `lr`: a group with that much has its part's rate
    numbers: dict[str, Numbers]  # `schedule.Clock` under "clock", and the rule's state by part


def load(ledger: Ledger, name: str, rule: Rule, on_host: bool = True) -> Any:
    """The clock, or the state of the part with this name."""
    numbers, kind = ledger["numbers"][name], Clock if name == "clock" else rule.State
    return kind(*read(numbers, on_host)) if isinstance(numbers, Tensor) else kind(**numbers)


def store(ledger: Ledger, name: str, values: Any, valid: Flag = True) -> None:
    if isinstance(numbers := ledger["numbers"][name], Tensor):
        write(numbers, values, valid)
    elif valid:
        ledger["numbers"][name] = values._asdict()


def move(ledger: Ledger, rule: Rule, device: torch.device) -> None:
    """Puts the numbers into tensors on this device."""
    for name, numbers in ledger["numbers"].items():
        if not (isinstance(numbers, Tensor) and numbers.device == device):
            values = load(ledger, name, rule)
            ledger["numbers"][name] = torch.tensor(values, dtype=torch.float64, device=device)


def saved_form(ledger: Ledger, rule: Rule) -> Ledger:
    numbers = {name: load(ledger, name, rule)._asdict() for name in ledger["numbers"]}
    saved = ledger.copy()
    saved["numbers"] = numbers
    return deepcopy(saved)


def require_match(saved_groups: list[dict[str, Any]], optimizer: str, rule: str) -> None:
    saved = saved_groups[0].get(KEY) if saved_groups else None
    if saved is None:
        raise ValueError(f"this state was not saved by an adlr optimizer, so not by {optimizer}")
    if saved["format"] > FORMAT:
        raise ValueError(
            f"this state has format {saved['format']}, and this version of adlr reads "
            f"formats up to {FORMAT}: upgrade adlr"
        )
    if (saved["optimizer"], saved["rule"]) != (optimizer, rule):
        raise ValueError(
            f"this state is from {saved['optimizer']} with the {saved['rule']} rule, "
            f"not from {optimizer} with the {rule} rule"
        )
