"""What each of two gloo ranks runs for test_distributed.py. It saves what it saw, by scenario."""

import sys
from copy import deepcopy
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import DRIFT_KINDS, KINDS, batch, flat, loss_on, network, sampling, train
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import adlr
from adlr.tensors.shards import whole

STEPS, MIDWAY = 36, 27  # from step 25 on, some steps measure nothing
OPTIONS = {"total_steps": STEPS, "weight_decay": 0.01}


def model():
    return network(dtype=torch.float64, width=37)  # 37, 9 and 1 rows: all shard unevenly


def run(net, optimizer, steps=range(STEPS), spoil=None):
    rates, calls = [], []
    for step in steps:
        optimizer.zero_grad()
        loss_on(net, *(column.chunk(2)[dist.get_rank()] for column in batch(step))).backward()
        if spoil:
            spoil()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            optimizer.step()
        calls.append([call.args[0].numel() for call in all_reduce.call_args_list])
        rates.append(adlr.current_lr(optimizer))
    return {"rates": rates, "collectives": calls, "weights": flat(map(whole, net.parameters()))}


def ddp(kind):
    net = DistributedDataParallel(model())
    return run(net, KINDS[kind](net.parameters(), **OPTIONS))


def sharded(kind):
    net = fully_shard(model(), mesh=init_device_mesh("cpu", (2,)))
    return net, KINDS[kind](net.parameters(), **OPTIONS)


def fsdp2(kind):
    return run(*sharded(kind))


def fsdp2_sampled(kind):
    """A whole run, and its last weights after a resume from a sharded and a full checkpoint."""
    folder, full = Path(sys.argv[2], kind), StateDictOptions(full_state_dict=True)

    def finish(weights, state, options=None):
        net, optimizer = sharded(kind)
        parts = {"model_state_dict": weights, "optim_state_dict": state}
        set_state_dict(net, optimizer, **parts, options=options)
        return run(net, optimizer, range(MIDWAY, STEPS))["weights"]

    with sampling():
        net, optimizer = sharded(kind)
        first = run(net, optimizer, range(MIDWAY))["rates"]
        dcp.save(dict(zip("mo", get_state_dict(net, optimizer), strict=True)), checkpoint_id=folder)
        loaded = dict(zip("mo", get_state_dict(*sharded(kind)), strict=True))
        dcp.load(loaded, checkpoint_id=folder)
        gathered = deepcopy(get_state_dict(net, optimizer, options=full))
        resumed = {"sharded": finish(loaded["m"], loaded["o"]), "full": finish(*gathered, full)}
        rest = run(net, optimizer, range(MIDWAY, STEPS))
        return rest | resumed | {"rates": first + rest["rates"]}


def fsdp2_nan_on_one_rank(kind):
    net, optimizer = sharded(kind)
    before = run(net, optimizer, range(3))["weights"]

    def spoil():
        if dist.get_rank() == 1:
            net[0].bias.grad.to_local()[0] = torch.nan

    after = run(net, optimizer, [3], spoil)["weights"]
    return {"moved": not after.equal(before), "skipped": adlr.diagnostics(optimizer)["skipped"]}


def fsdp1(kind, use_orig_params=False, **options):
    net = FullyShardedDataParallel(
        model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    options.setdefault("shard_group", net.process_group)
    if kind in DRIFT_KINDS:
        options.setdefault("pretrained", False)
    return run(net, KINDS[kind](net.parameters(), **OPTIONS, **options))


def zero(kind):
    def build():
        ours = partial(KINDS[kind], **OPTIONS)
        return ZeroRedundancyOptimizer(net.parameters(), ours)

    net = DistributedDataParallel(model())
    optimizer = build()
    first = run(net, optimizer, range(MIDWAY))
    optimizer.consolidate_state_dict()
    saved = [optimizer.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    optimizer = build()
    optimizer.load_state_dict(saved[0])
    second = run(net, optimizer, range(MIDWAY, STEPS))
    return second | {"rates": first["rates"] + second["rates"]}


def zero_unfrozen(kind):
    """One tensor, so that only one rank sees a newcomer."""
    net = model()
    ours = partial(KINDS[kind], shard_group=dist.group.WORLD, **OPTIONS)
    optimizer = ZeroRedundancyOptimizer(net.parameters(), ours)
    rates = train_and_unfreeze(net, optimizer)
    return {"rates": rates, "weights": flat(net)}


def train_and_unfreeze(net, optimizer):
    net[0].weight.requires_grad_(False)
    rates = train(net, optimizer, MIDWAY)
    net[0].weight.requires_grad_(True)
    return rates + train(net, optimizer, range(MIDWAY, STEPS))


def fsdp1_sampled(kind):
    """The rates before and after a full checkpoint, which cannot hold a sample."""
    fsdp = FullyShardedDataParallel
    net = fsdp(model(), device_id=torch.device("cpu"))
    options = {"shard_group": net.process_group, "pretrained": False, **OPTIONS}
    with sampling():
        optimizer = KINDS[kind](net.parameters(), **options)
        before = run(net, optimizer, range(MIDWAY))["rates"]
        saved = fsdp.full_optim_state_dict(net, optimizer, rank0_only=False)
        optimizer = KINDS[kind](net.parameters(), **options)
        optimizer.load_state_dict(fsdp.optim_state_dict_to_load(net, optimizer, saved))
        return {"rates": (before[-1], run(net, optimizer, [MIDWAY])["rates"][0])}


def fsdp1_wrapped_late(kind):
    net = model()
    optimizer = KINDS[kind](net.parameters(), **OPTIONS)
    net = FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=True)
    return run(net, optimizer)


def zero_averaged_and_extended(kind, wrap=ZeroRedundancyOptimizer):
    net = model()
    optimizer = wrap(net.parameters(), partial(KINDS[kind], average=True, total_steps=10))
    train(net, optimizer, 10)
    with adlr.averaged(optimizer):
        average = flat(net)
    if wrap is ZeroRedundancyOptimizer:
        optimizer.consolidate_state_dict()
        saved = [optimizer.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
    else:
        saved = [optimizer.state_dict()]
    optimizer = wrap(net.parameters(), partial(KINDS[kind], total_steps=100))
    optimizer.load_state_dict(saved[0])
    return {"weights": average, "rates": train(net, optimizer, range(10, 15))}


def validated(kind, how=None):
    """Each rank scores half of the data, and the losses are made to turn after 20 steps."""
    net, options = model(), {"pretrained": False} if kind in DRIFT_KINDS else {}
    build = partial(KINDS[kind], **OPTIONS, **options)
    if how == "fsdp1":
        net = FullyShardedDataParallel(net, device_id=torch.device("cpu"))
        build = partial(build, shard_group=net.process_group)
    elif how == "fsdp2":
        net = fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    optimizer = (ZeroRedundancyOptimizer if how == "zero" else lambda p, b: b(p))(
        net.parameters(), build
    )
    data = [column.chunk(2)[dist.get_rank()] if how else column for column in batch(99)]
    rates, losses = [], []
    for start in range(0, 40, 10):
        rates += train(net, optimizer, range(start, start + 10))
        losses.append(adlr.validate(optimizer, net, lambda: loss_on(net, *data) + len(losses) // 2))
    best = adlr.load_best(optimizer, net)
    with torch.no_grad():
        return {"rates": rates, "losses": losses, "best": best, "now": loss_on(net, *batch(99))}


def tensor_parallel(kind, parallel=True):
    """A norm on a split sequence, then a layer split by columns and one by rows, on a sample."""
    torch.manual_seed(0)
    layers = nn.LayerNorm(8), nn.Linear(8, 80), nn.Tanh(), nn.Linear(80, 8)
    net, rates = nn.Sequential(*layers).double(), []
    if parallel:
        plan = {
            "0": SequenceParallel(),
            "1": ColwiseParallel(input_layouts=Shard(1)),
            "3": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(net, init_device_mesh("cpu", (2,)), plan)
    optimizer = KINDS[kind](net.parameters(), **OPTIONS)
    for step in range(12):
        x = torch.randn(2, 16, 8, generator=torch.Generator().manual_seed(step)).double()
        x = x.chunk(2, 1)[dist.get_rank()] if parallel else x
        optimizer.zero_grad()
        ((net(x) - x.sin()).square().sum() / 256).backward()
        with sampling():
            optimizer.step()
        rates.append(adlr.current_lr(optimizer))
    return {"rates": rates, "weights": flat(map(whole, net.parameters()))}


def equal_matrices(kind, parallel=True):
    """Three of one shape, which Muon shares out between the ranks. AdamW's step is compiled."""
    torch.manual_seed(0)
    net = nn.Sequential(*[nn.Linear(7, 7) for _ in range(3)]).double()
    if parallel:
        fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    optimizer, rates = KINDS[kind](net.parameters(), **OPTIONS), []
    step = optimizer.step
    if parallel and kind == "adamw":
        step = torch.compile(step, backend="eager", fullgraph=True)
    for index in range(4):
        x = torch.randn(16, 7, generator=torch.Generator().manual_seed(index)).double()
        optimizer.zero_grad()
        (net(x) - x.sin()).square().mean().backward()
        with sampling():
            step()
        rates.append(adlr.current_lr(optimizer))
    return {"rates": rates, "weights": flat(map(whole, net.parameters()))}


SCENARIOS = {
    "equal_matrices": equal_matrices,
    **{f.__name__: f for f in (fsdp1_wrapped_late, zero_averaged_and_extended, tensor_parallel)},
    **{f.__name__: f for f in (ddp, fsdp2, fsdp2_sampled, fsdp2_nan_on_one_rank)},
    **{f"{how}_validated": partial(validated, how=how) for how in ("fsdp1", "fsdp2", "zero")},
    "zero": zero,
    "fsdp1": fsdp1,
    "fsdp1_original": partial(fsdp1, use_orig_params=True),
    "fsdp1_unknown": partial(fsdp1, pretrained=None),
    "zero_unfrozen": zero_unfrozen,
    "fsdp1_sampled": fsdp1_sampled,
    "fsdp1_no_group": partial(fsdp1, shard_group=None),
    "fsdp1_original_no_group": partial(fsdp1, use_orig_params=True, shard_group=None),
}

if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    seen = {}
    for name, scenario in SCENARIOS.items():
        kinds = ("adamw", "wrapped") if name.endswith("validated") else KINDS
        for kind in ["adamw"] if name in ("fsdp1_unknown", "fsdp1_sampled") else kinds:
            try:
                seen[name, kind] = scenario(kind)
            except ValueError as error:
                seen[name, kind] = {"error": str(error)}
    torch.save(seen, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
