"""`python -m benchmarks.quality.pictures`: draws the published runs into docs/."""

from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from adlr.lab.report.figures import COLOURS, RC
from benchmarks.quality.contenders import WRAPPABLE
from benchmarks.quality.runs import PUBLISHED
from benchmarks.quality.tables import beside_references
from benchmarks.quality.workloads import SETS

DOCS = Path(__file__).parents[2] / "docs"
CONTEST = {
    "adlr-auto": "adlr.auto, one run",
    "muon": "Muon, tuned",
    "schedule-free": "Schedule-Free, tuned",
    "prodigy": "Prodigy",
}
MARKERS = "os^DvPX<"


def ratios(runs, workloads, labels, over):
    """A row for each workload, and a mark for each optimizer's mean over seeds."""
    runs = runs[runs.workload.isin(workloads) & runs.optimizer.isin(labels)]
    means = np.exp(runs.groupby(["workload", "optimizer"]).log.mean()).unstack()
    means = means.reindex(workloads).dropna(how="all")[::-1]
    axes = Figure((7.5, 1.3 + 0.24 * len(means)), layout="constrained").subplots()
    edge = min(1.6, means.max(axis=None))
    for (name, label), colour, marker in zip(labels.items(), COLOURS, MARKERS, strict=False):
        filled = "full" if name == "adlr-auto" else "none"
        style = {"color": colour, "fillstyle": filled, "markersize": 7, "label": label}
        axes.plot(means[name].clip(upper=edge), means.index, marker, **style)
    axes.axvline(1, color="grey", zorder=0)
    beyond = f"\nBeyond {edge} is drawn at {edge}." * bool(means.max(axis=None) > edge)
    axes.set_xlabel(f"Held-out loss over {over}: lower is better.{beyond}")
    axes.figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return axes.figure


def sweeps(runs):
    figure = Figure((7.5, 5), layout="constrained")
    for column, name in zip(
        figure.subplots(2, 2, sharex="col").T, ("widths", "lengths"), strict=True
    ):
        own = runs[runs.workload.isin(SETS[name])]
        own = own.assign(size=own.workload.str.split("-").str[1].astype(int))
        means = own.groupby(["optimizer", "size"])[["rate", "log"]].mean()
        labels = {"adlr-adamw": "AdLRAdamW", "adamw": "AdamW, tuned"}
        for (optimizer, label), colour in zip(labels.items(), COLOURS, strict=False):
            column[0].loglog(means.rate[optimizer], "o-", color=colour, label=label)
            column[1].semilogx(np.exp(means.log[optimizer]), "o-", color=colour)
        column[0].set_ylabel("Highest rate")
        column[1].set(ylabel="Loss over AdamW's", xticks=sorted({*own["size"]}))
        column[1].set_xlabel("Width" if name == "widths" else "Steps")
        column[1].xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    figure.axes[0].legend(frameon=False)
    return figure


def main():
    runs = beside_references(pd.read_csv(PUBLISHED))
    wrapped = {f"adaptive-{name}": name for name in WRAPPABLE}
    real, small = ([*SETS[f"unseen-{a}"], *SETS[a]] for a in ("real", "small"))
    with matplotlib.rc_context(RC | {"text.parse_math": True}):
        pictures = {
            "real": ratios(runs, real, CONTEST, "tuned AdamW's"),
            "small": ratios(runs, small, CONTEST, "tuned AdamW's"),
            "adaptive": ratios(runs, [*small, *real], wrapped, "the same optimizer's, tuned"),
            "sweeps": sweeps(runs),
        }
        for name, figure in pictures.items():
            figure.savefig(DOCS / f"{name}.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
