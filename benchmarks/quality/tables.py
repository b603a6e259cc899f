"""Markdown tables of held-out scores, against those of a tuned optimizer on the same seed."""

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.quality.contenders import RIVALS, SELF_TUNING, reference_of
from benchmarks.quality.workloads import WORKLOADS


def beside_references(runs):
    """A run is wrecked if it is no better than untrained, or gains under half the accuracy."""
    runs = runs.astype({"loss": float, "accuracy": float}).fillna({"loss": np.inf})
    runs["loss"] = runs.loss.clip(lower=1e-12)  # fitted data can give 0, which has no logarithm
    theirs = runs.rename(columns={"optimizer": "over", "workload": "whole"})
    whole = runs.workload.map(lambda name: WORKLOADS[name].against or name)
    runs = runs.assign(over=runs.optimizer.map(reference_of), whole=whole)
    both = runs.merge(theirs, on=["whole", "over", "seed"], suffixes=("", "_theirs"))
    both = both.fillna({"untrained_theirs": both.untrained})
    by_loss = both.workload.map(lambda name: WORKLOADS[name].goal == "loss")
    halfway = (both.untrained_theirs + both.accuracy_theirs) / 2
    sound = np.where(by_loss, both.loss < both.untrained_theirs, both.accuracy >= halfway)
    ahead, log = 100 * (both.accuracy - both.accuracy_theirs), np.log(both.loss / both.loss_theirs)
    return both.assign(by_loss=by_loss, wrecked=~sound, ahead=ahead, log=log)


def with_interval(logs):
    """The geometric mean over seeds, and the half-width of its 95% t interval."""
    if not np.isfinite(logs).all():
        return f"{np.sum(~np.isfinite(logs))} diverged"
    mean, count = np.exp(logs.mean()), len(logs)
    spread = f" ± {mean * stats.sem(logs) * stats.t.ppf(0.975, count - 1):.3f}" if count > 1 else ""
    return f"{mean:.3f}{spread}"


def summary(runs):
    """Each workload counts by what its grid was searched for."""

    def row(own):
        found = {"over": own.over.iloc[0], "wrecked runs": f"{own.wrecked.sum()} of {len(own)}"}
        if len(logs := own[own.by_loss]):
            means = np.exp(logs.groupby("workload").log.mean())
            found["loss"] = with_interval(logs.groupby("seed").log.mean())
            found["worst loss"] = f"{means.max():.3f} ({means.idxmax()})"
        if len(points := own[~own.by_loss].groupby("workload").ahead.mean()):
            found["accuracy"] = f"{points.mean():+.1f}"
            found["worst accuracy"] = f"{points.min():+.1f} ({points.idxmin()})"
        return found

    rows = {name: row(own) for name, own in runs[runs.optimizer != runs.over].groupby("optimizer")}
    return pd.DataFrame(rows).T.to_markdown(disable_numparse=True)


def contest(runs):
    """`auto`'s loss over that of the tuned rival that validates best, and of untuned ones.

    The mean is over the seeds that every workload has.
    """
    rows, logs = {}, {}
    for name, own in runs.dropna(subset="validation").groupby("workload"):
        losses = np.log(own.pivot(index="seed", columns="optimizer", values="loss"))
        if {"adlr-auto", *RIVALS} <= {*losses}:
            validated = own[own.optimizer.isin(RIVALS)].groupby("optimizer").validation.mean()
            losses["best tuned"] = losses[best := validated.idxmin()]
            others = losses.filter(["best tuned", *SELF_TUNING])
            logs[name] = others.rsub(losses["adlr-auto"], axis=0).dropna()
            rows[name] = {"which is": best, **logs[name].apply(with_interval)}
    if logs:
        seeds = pd.concat(logs).groupby("seed")
        complete = seeds.mean()[seeds.size() == len(logs)]
        rows["mean"] = dict(complete.apply(with_interval))
    return pd.DataFrame(rows).T.fillna("")


def by_workload(runs):
    def cell(own):
        itself, rate = (own.optimizer == own.over).all(), own.rate.astype(float).iloc[0]
        text = f"{own.loss.mean():.4g}" if itself else with_interval(own.log)
        text += f", {own.accuracy.mean():.1%}" * bool(own.accuracy.notna().all())
        return text + f" at {rate:.2g}" * bool(rate > 0)

    cells = {key: cell(own) for key, own in runs.groupby(["workload", "optimizer"])}
    return pd.Series(cells).unstack().to_markdown(disable_numparse=True)
