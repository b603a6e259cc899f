"""Markdown tables of held-out scores, against tuned AdamW's on the same seed."""

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.quality.contenders import AUTO, CONTENDERS
from benchmarks.quality.workloads import WORKLOADS


def column(protocol, workloads, optimizer, field):
    """One row per workload, one column per seed."""
    scores = [protocol.scores(workload, optimizer) for workload in workloads]
    return np.array([[getattr(score, field) for score in row] for row in scores], float)


def log_ratios(protocol, workloads, optimizer, reference="adamw"):
    ours, theirs = (column(protocol, workloads, o, "loss") for o in (optimizer, reference))
    return np.log(ours / theirs)


def points_ahead(protocol, workloads, optimizer, reference="adamw"):
    ours, theirs = (column(protocol, workloads, o, "accuracy") for o in (optimizer, reference))
    return ours - theirs


def is_wrecked(protocol, workload, seed, score):
    """No better than its start, or with under half of the accuracy that tuned AdamW gains."""
    start = protocol.untrained(workload, seed)
    if WORKLOADS[workload].goal == "loss":
        return score.loss >= start.loss
    tuned = protocol.score(workload, "adamw", protocol.rate(workload, "adamw"), seed)
    return score.accuracy < (start.accuracy + tuned.accuracy) / 2


def with_interval(logs):
    """The geometric mean over seeds, and the half-width of its 95% t interval."""
    if not np.isfinite(logs).all():
        return f"{np.sum(~np.isfinite(logs))} diverged"
    mean = np.exp(logs.mean())
    if len(logs) == 1:
        return f"{mean:.3f}"
    return f"{mean:.3f} ± {mean * stats.sem(logs) * stats.t.ppf(0.975, len(logs) - 1):.3f}"


def summary(protocol, workloads, optimizers, reference="adamw"):
    """Each workload counts by what its grid was searched for."""
    by_loss, by_accuracy = (
        [w for w in workloads if WORKLOADS[w].goal == goal] for goal in ("loss", "accuracy")
    )
    rows = {optimizer: {} for optimizer in optimizers}
    for optimizer, row in rows.items():
        if by_loss:
            logs = log_ratios(protocol, by_loss, optimizer, reference)
            worst = logs.mean(1).argmax()
            row["loss"] = with_interval(logs.mean(0))
            row["worst loss"] = f"{np.exp(logs[worst].mean()):.3f} ({by_loss[worst]})"
        if by_accuracy:
            points = points_ahead(protocol, by_accuracy, optimizer, reference).mean(1)
            row["accuracy"] = f"{points.mean():+.1f}"
            row["worst accuracy"] = f"{points.min():+.1f} ({by_accuracy[points.argmin()]})"
        row["wrecked runs"] = sum(
            is_wrecked(protocol, workload, *run)
            for workload in workloads
            for run in zip(protocol.seeds, protocol.scores(workload, optimizer), strict=True)
        )
    return pd.DataFrame(rows).T.to_markdown(disable_numparse=True)


def by_workload(protocol, workloads, optimizers):
    def cell(workload, optimizer):
        loss, accuracy = (column(protocol, [workload], optimizer, f) for f in ("loss", "accuracy"))
        value = f"{loss.mean():.4g}"
        if optimizer != "adamw":
            value = with_interval(log_ratios(protocol, [workload], optimizer)[0])
        if np.isfinite(accuracy).all():
            value += f", {accuracy.mean():.1f}%"
        tuned = optimizer != AUTO and CONTENDERS[optimizer].tuned
        return f"{value} at {protocol.rate(workload, optimizer):.2g}" if tuned else value

    columns = {o: {w: cell(w, o) for w in workloads} for o in optimizers}
    return pd.DataFrame(columns).rename(columns={"adamw": "adamw: loss"}).to_markdown()


def settings(workloads):
    rows = {w: WORKLOADS[w]._asdict() | {"batch": WORKLOADS[w].batch or "all"} for w in workloads}
    return pd.DataFrame(rows).T[["steps", "batch", "weight_decay"]].to_markdown()
