"""What `torch.compile` cannot trace. Importing this loads the compiler, so only it does."""

import torch

from adlr.state.keeper import OPTIMIZERS
from adlr.state.shared import move
from adlr.tensors.buckets import device_of
from adlr.tensors.shards import offsets_of


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def admit_for_real(optimizer_id: int) -> None:
    """Runs whenever the step is traced, which new or changed parameters bring about."""
    optimizer = OPTIMIZERS[optimizer_id]
    keeper, groups = optimizer._keeper, optimizer.param_groups
    keeper.admit(optimizer)
    move(keeper.shared(groups), keeper.rule, device_of(groups))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def constant_offsets(tensor: torch.Tensor) -> tuple[int, ...]:
    return offsets_of(tensor)
