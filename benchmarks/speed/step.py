"""Time and memory of a step, over a whole run: `python -m benchmarks.speed.step`."""

import time
import warnings
from functools import partial
from typing import Annotated

import pandas as pd
import torch
import typer
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

import adlr
from adlr.lab.run.torch_muon import MuonWithAdamW
from adlr.rules.drift import SPARSEST
from benchmarks.speed.shapes import SHAPES

STEPS, TURN = 500, 25


def schedule_free(weights):
    optimizer = AdamWScheduleFree(weights)
    optimizer.train()
    return optimizer


def adaptive(inner):
    return lambda weights: adlr.Adaptive(inner(weights))


fused_adamw = partial(torch.optim.AdamW, fused=True)
# name: (how to build it, the optimizer that its time is divided by)
CONTENDERS = {
    "fused SGD": (partial(torch.optim.SGD, momentum=0.9, fused=True), "fused SGD"),
    "AdLR": (adlr.AdLR, "fused SGD"),
    "AdLR paper": (partial(adlr.AdLR, rule="paper", gamma1=1e-9, gamma2=0), "fused SGD"),
    "AdLR caffe": (partial(adlr.AdLR, rule="caffe"), "fused SGD"),
    "fused AdamW": (fused_adamw, "fused AdamW"),
    "AdLRAdamW": (adlr.AdLRAdamW, "fused AdamW"),
    "Adaptive(fused AdamW)": (adaptive(fused_adamw), "fused AdamW"),
    "RMSprop": (torch.optim.RMSprop, "RMSprop"),
    "Adaptive(RMSprop)": (adaptive(torch.optim.RMSprop), "RMSprop"),
    "Prodigy": (Prodigy, "AdLRAdamW"),
    "Schedule-Free": (schedule_free, "AdLRAdamW"),
    "AdLRMuon": (adlr.AdLRMuon, "AdLRMuon"),
    "torch Muon": (partial(MuonWithAdamW, weight_decay=0), "AdLRMuon"),
}


def seconds_for(optimizer, steps, device):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        optimizer.step()
    synchronize()
    return time.perf_counter() - start


def peak_bytes(work, device):
    """The most memory that torch holds at once during `work`, beyond what it held before."""
    if device != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        work()
        return torch.accelerator.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


def weights_of(shapes, dtype, device):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.empty(s, dtype=dtype, device=device)) for s in shapes]
    for weight in weights:
        weight.grad = 1e-3 * torch.randn_like(torch.nn.init.normal_(weight, std=0.02))
    return weights


def measure(shapes, dtype, names, patience, device="cpu"):
    """The contenders take turns on the same weights and gradients; each keeps its own state.

    The first step, which builds that state, counts. A contender stops early once it has had
    `patience` seconds, and its later steps are then taken to cost as much as those so far.
    """
    weights = weights_of(shapes, dtype, device)
    start, size = [weight.detach().clone() for weight in weights], sum(w.nbytes for w in weights)
    for name in names:  # so that no contender pays for loading torch's kernels
        seconds_for(CONTENDERS[name][0](weights_of([(96, 64), (64,)], dtype, device)), 3, device)
    optimizers = {name: CONTENDERS[name][0](weights) for name in names}
    first, later = {}, {name: [] for name in names}
    for name, optimizer in optimizers.items():
        torch._foreach_copy_([weight.data for weight in weights], start)
        first[name] = seconds_for(optimizer, 1, device)
    for turn in range(STEPS // TURN):
        for name, optimizer in optimizers.items():
            steps = 1 if first[name] > patience / 4 else TURN - (turn == 0)
            if sum(later[name]) < patience:
                torch._foreach_copy_([weight.data for weight in weights], start)
                later[name] += [seconds_for(optimizer, steps, device) / steps] * steps
    means = {k: (first[k] + (STEPS - 1) * sum(v) / len(v)) / STEPS for k, v in later.items()}
    for name, optimizer in optimizers.items():
        state = [t for t in tree_leaves(optimizer.state_dict()) if isinstance(t, torch.Tensor)]
        cycle = SPARSEST if len(later[name]) >= TURN * 4 else 1  # so that a step measures
        yield {
            "optimizer": name,
            "steps": 1 + len(later[name]),
            "first ms": 1e3 * first[name],
            "ms": 1e3 * means[name],
            "ratio": means[name] / means.get(CONTENDERS[name][1], means[name]),
            "over": CONTENDERS[name][1],
            "state / weights": sum(tensor.nbytes for tensor in state) / size,
            "peak / weights": peak_bytes(partial(seconds_for, optimizer, cycle, device), device)
            / size,
        }


def main(
    model: Annotated[list[str] | None, typer.Option(help=", ".join(SHAPES))] = None,
    dtype: Annotated[str, typer.Option(help="float32 or bfloat16")] = "float32",
    optimizer: Annotated[list[str] | None, typer.Option(help="; ".join(CONTENDERS))] = None,
    patience: Annotated[float, typer.Option(help="Seconds for each contender.")] = 60,
    device: str = "cpu",
):
    torch.set_flush_denormal(True)
    warnings.filterwarnings("ignore", "adlr was given no end")
    for name in model or SHAPES:
        names = optimizer or list(CONTENDERS)
        rows = measure(SHAPES[name](), getattr(torch, dtype), names, patience, device)
        table = pd.DataFrame(rows).to_markdown(index=False, floatfmt=".4g")
        print(f"\n{name}, {dtype}\n\n{table}", flush=True)


if __name__ == "__main__":
    typer.run(main)
