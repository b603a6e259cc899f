"""What `torch.compile` cannot trace. Importing this loads the compiler, so only it does."""

from typing import Any

import torch

from adlr.state.shared import move
from adlr.tensors.buckets import device_of


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def admit_for_real(optimizer: Any) -> None:
    """Runs whenever the step is traced, which new or changed parameters bring about."""
    keeper, groups = optimizer._keeper, optimizer.param_groups
    keeper.admit(optimizer)
    move(keeper.shared(groups), keeper.rule, device_of(groups))
