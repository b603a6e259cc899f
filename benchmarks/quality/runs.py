"""A workload is a study of the lab's, whose folder keeps its runs."""

from dataclasses import replace
from operator import itemgetter
from pathlib import Path

from torch import nn

from adlr.lab.cli.commands import run_study
from adlr.lab.report.stats import Table
from adlr.lab.results import score
from adlr.lab.run import methods
from adlr.lab.run.code import code_of
from adlr.lab.run.trainer import device_named
from adlr.lab.settings import Request
from adlr.lab.tasks.batches import each, tensors
from adlr.lab.tasks.prepare import prepare_task
from adlr.tensors.hardware import has_fast_bfloat16
from benchmarks.quality.contenders import CONTENDERS
from benchmarks.quality.workloads import WORKLOADS

PUBLISHED = Path(__file__).with_name("published.csv")
L2_PER_DECAY = 0.01  # a decoupled decay of 0.05 stands for the customary L2 of 5e-4


def prepared(name, device):
    """Rates are searched on the validation data, with a seed that is not reported."""
    workload = WORKLOADS[name]
    task, fast = workload.task(), workload.real_size and has_fast_bfloat16(device_named(device))
    settings = {"steps": workload.steps, "horizon": workload.declared}
    settings |= {"batch_size": workload.batch or len(tensors(task.train)[0])}
    settings |= {"precision": "bfloat16" if fast else "float32", "anneal": True, "search": True}
    settings["tests"] = workload.checks or 1
    task = replace(task, validation=task.test, clip=workload.clip)
    if workload.checks:
        even, odd = (each(itemgetter(slice(start, None, 2)), task.test) for start in (0, 1))
        task = replace(task, validation=even, test=odd)
    task = replace(task, minimize="loss" if workload.goal == "loss" else None)
    code = code_of("benchmarks.quality.workloads", on_adlr=False)
    return prepare_task(Request(name, **settings), task, [code])


def runs_of(name, optimizers, seeds, out, where):
    """A row for each reported run, at its best check. `rate` is the tuned one, or the highest."""
    workload, ready, entries = WORKLOADS[name], prepared(name, where.device), {}
    norms = any(isinstance(layer, nn.BatchNorm2d) for layer in ready.model.modules())
    decay = workload.weight_decay
    numbers = {"decay": decay, "l2": decay * L2_PER_DECAY, "fivefold": 5 * decay}
    lower = (16 if workload.pretrained else 1) * (2 if workload.real_size else 1)
    for optimizer in optimizers:
        text, first = CONTENDERS[optimizer]
        text = text.format(**numbers, first_distance=1e-4 if norms else 1e-6)
        entries[optimizer] = methods.entry(text, [first / lower] if first else [])
    folder = Path(out, f"{name}_{ready.setup.precision}_{ready.setup.fingerprint}")
    study = run_study(ready, list(entries.values()), seeds, folder, where)
    chosen = [entry.method for entry in methods.tried(entries.values(), ready.model, ready.setup)]
    codes = {(method.label, method.code) for method in chosen}
    current = {k: v for k, v in study.results.items() if (k.method.label, k.method.code) in codes}
    tuned = Table(study._replace(results=current)).tuned
    for optimizer, method in zip(entries, chosen, strict=True):
        for run in (cell := tuned[method.label]).runs:
            row = {"workload": name, "optimizer": optimizer, "seed": run["seed"]}
            row["rate"] = cell.rate or max(run["curves"].get("lr", {"values": [0]})["values"])
            for key in ("loss", "accuracy"):
                row[key] = score(run, ready.setup, f"test_{key}", best=True)
            row["validation"] = score(run, ready.setup, "validation_loss", best=True)
            yield row | {key: run[key] for key in ("untrained", "seconds")}
