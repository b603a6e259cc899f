"""Markdown tables of held-out loss, as ratios to tuned AdamW's on the same seed."""

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.quality.contenders import CONTENDERS
from benchmarks.quality.protocol import SEEDS
from benchmarks.quality.workloads import WORKLOADS


def log_ratios(protocol, workloads, optimizer, reference="adamw"):
    """One row per workload, one column per seed."""
    ours, theirs = ([protocol.losses(w, o) for w in workloads] for o in (optimizer, reference))
    return np.log(np.divide(ours, theirs))


def with_interval(logs):
    """The geometric mean over seeds, and the half-width of its 95% t interval."""
    if not np.isfinite(logs).all():
        return f"{np.sum(~np.isfinite(logs))} diverged"
    mean = np.exp(logs.mean())
    return f"{mean:.3f} ± {mean * stats.sem(logs) * stats.t.ppf(0.975, len(logs) - 1):.3f}"


def summary(protocol, workloads, optimizers, reference="adamw"):
    rows = {}
    for optimizer in optimizers:
        logs = log_ratios(protocol, workloads, optimizer, reference)
        worst = logs.mean(1).argmax()
        failed = sum(
            loss >= protocol.untrained(workload, seed)
            for workload in workloads
            for seed, loss in zip(SEEDS, protocol.losses(workload, optimizer), strict=True)
        )
        rows[optimizer] = {
            "mean": with_interval(logs.mean(0)),
            "worst": f"{np.exp(logs[worst].mean()):.3f} ({workloads[worst]})",
            "runs no better than their start": failed,
        }
    return pd.DataFrame(rows).T.to_markdown()


def by_workload(protocol, workloads, optimizers):
    def cell(workload, optimizer):
        if optimizer == "adamw":
            value = f"{np.mean(protocol.losses(workload, optimizer)):.4g}"
        else:
            value = with_interval(log_ratios(protocol, [workload], optimizer)[0])
        tuned = CONTENDERS[optimizer].tuned
        return f"{value} at {protocol.rate(workload, optimizer):.2g}" if tuned else value

    columns = {o: {w: cell(w, o) for w in workloads} for o in optimizers}
    return pd.DataFrame(columns).rename(columns={"adamw": "adamw: loss"}).to_markdown()


def settings(workloads):
    rows = {w: WORKLOADS[w]._asdict() | {"batch": WORKLOADS[w].batch or "all"} for w in workloads}
    return pd.DataFrame(rows).T[["steps", "batch", "weight_decay"]].to_markdown()
