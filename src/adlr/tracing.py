"""What `torch.compile` cannot trace. Importing this loads the compiler, so only it does."""

from typing import Any

import torch

from adlr.engine import device_of
from adlr.ledger import move


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def admit_for_real(optimizer: Any) -> None:
    """Runs whenever the step is traced, which new parameters bring about."""
    optimizer._admit()
    move(optimizer._ledger(), optimizer._rule, device_of(optimizer.param_groups))
