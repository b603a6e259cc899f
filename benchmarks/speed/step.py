"""Time and memory of one optimizer step: `python -m benchmarks.speed.step`."""

import statistics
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
from adlr.rules.drift import SPARSEST, THINNING
from benchmarks.speed.shapes import SHAPES

SETTLED = SPARSEST * THINNING  # from this step on, drift measures one step in SPARSEST


def schedule_free(weights):
    optimizer = AdamWScheduleFree(weights)
    optimizer.train()
    return optimizer


# name: (how to build it, the optimizer that its time is divided by)
CONTENDERS = {
    "fused SGD": (partial(torch.optim.SGD, momentum=0.9, fused=True), "fused SGD"),
    "AdLR": (adlr.AdLR, "fused SGD"),
    "AdLR paper": (partial(adlr.AdLR, rule="paper", gamma1=1e-9, gamma2=0), "fused SGD"),
    "AdLR caffe": (partial(adlr.AdLR, rule="caffe"), "fused SGD"),
    "fused AdamW": (partial(torch.optim.AdamW, fused=True), "fused AdamW"),
    "AdLRAdamW": (adlr.AdLRAdamW, "fused AdamW"),
    "AdLRAdamW, first steps": (adlr.AdLRAdamW, "fused AdamW"),
    "Prodigy": (Prodigy, "AdLRAdamW"),
    "Schedule-Free": (schedule_free, "AdLRAdamW"),
    "torch Muon": (partial(MuonWithAdamW, weight_decay=0), "torch Muon"),
    "AdLRMuon": (adlr.AdLRMuon, "torch Muon"),
}


def timer(name, optimizer, device):
    """A function that gives seconds per step, over drift's whole cycle of measurements."""
    optimizer.step()

    def mean_of(count, turn=None):
        if turn is not None:
            saved = optimizer.state_dict()
            shared = saved["param_groups"][0]["adlr"]
            shared["host_step"] = shared["numbers"]["clock"]["step"] = turn
            optimizer.param_groups[0]["adlr"].update(shared)
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(count):
            optimizer.step()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    def seconds(least):
        cycles = -(-least // SPARSEST) * SPARSEST
        if "first steps" in name:
            return mean_of(min(least, THINNING - 2), turn=1)  # the very first also builds state
        if name == "AdLRMuon" and least < SPARSEST:  # too slow for a cycle, so from its parts
            return (mean_of(1, SETTLED - 1) + (SPARSEST - 1) * mean_of(least)) / SPARSEST
        if name in ("AdLR", "AdLRAdamW", "AdLRMuon"):
            return mean_of(cycles, SETTLED - 1)
        return mean_of(cycles if name.startswith("fused") else least)

    return seconds


def peak_bytes(work):
    """The most memory that torch holds at once during `work`, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


def measure(shapes, dtype, names, rounds, device="cpu"):
    """The contenders take turns on the same weights and gradients; each keeps its own state."""
    torch.manual_seed(0)
    weights = [
        torch.nn.Parameter(0.02 * torch.randn(s, dtype=dtype, device=device)) for s in shapes
    ]
    for weight in weights:
        weight.grad = 1e-3 * torch.randn_like(weight)
    start, size = [weight.detach().clone() for weight in weights], sum(w.nbytes for w in weights)
    optimizers = {name: CONTENDERS[name][0](weights) for name in names}
    timers = {name: timer(name, optimizer, device) for name, optimizer in optimizers.items()}
    least = max(1, min(170, 2**26 // size))
    times = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            torch._foreach_copy_([weight.data for weight in weights], start)
            times[name].append(timers[name](least))
    for name, optimizer in optimizers.items():
        state = [t for t in tree_leaves(optimizer.state_dict()) if isinstance(t, torch.Tensor)]
        pairs = zip(times[name], times.get(CONTENDERS[name][1], times[name]), strict=True)
        yield {
            "optimizer": name,
            "ms": 1e3 * statistics.median(times[name]),
            "ratio": statistics.median(ours / theirs for ours, theirs in pairs),
            "over": CONTENDERS[name][1],
            "state / weights": sum(tensor.nbytes for tensor in state) / size,
            "peak / weights": peak_bytes(partial(timers[name], 1)) / size,
        }


def main(
    model: Annotated[list[str] | None, typer.Option(help=", ".join(SHAPES))] = None,
    dtype: Annotated[list[str] | None, typer.Option(help="float32, bfloat16")] = None,
    optimizer: Annotated[list[str] | None, typer.Option(help="; ".join(CONTENDERS))] = None,
    rounds: int = 5,
    device: str = "cpu",
):
    torch.set_flush_denormal(True)
    warnings.filterwarnings("ignore", "adlr was given no end")
    for name in model or SHAPES:
        for precision in dtype or ("float32", "bfloat16"):
            names = optimizer or list(CONTENDERS)
            rows = measure(SHAPES[name](), getattr(torch, precision), names, rounds, device)
            table = pd.DataFrame(rows).to_markdown(index=False, floatfmt=".3g")
            print(f"\n{name}, {precision}\n\n{table}", flush=True)


if __name__ == "__main__":
    typer.run(main)
