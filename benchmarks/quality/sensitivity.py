"""The plot of loss against starting rate."""

import numpy as np
from matplotlib.figure import Figure

WORKLOADS = ("mlp-batch-8", "vae-cifar")
RATES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
LINES = {
    **{"sgd": ":", "adamw": ":", "muon": ":", "schedule-free": ":"},
    **{"prodigy": "--", "d-adaptation": "--", "dog": "--", "mechanic": "--"},
    **{"adlr-sgd": "-", "adlr-adamw": "-", "adlr-muon": "-"},
}
COLOURS = ("C7", "C3", "C5", "C6", "C1", "C8", "C4", "C9", "k", "C0", "C2")


def plot(protocol, path):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, workload in zip(figure.subplots(1, 2, sharey=True), WORKLOADS, strict=True):
        best = protocol.score(workload, "adamw", protocol.rate(workload, "adamw")).loss
        for (optimizer, style), colour in zip(LINES.items(), COLOURS, strict=True):
            rates = sorted({*RATES, protocol.rate(workload, optimizer)})
            losses = [protocol.score(workload, optimizer, rate).loss for rate in rates]
            ratios = np.minimum(np.divide(losses, best), 3)
            axes.plot(rates, ratios, style, marker=".", color=colour, label=optimizer)
        axes.set(title=workload, xscale="log", xlabel="starting rate", ylim=(0.9, 1.5))
    figure.axes[0].set_ylabel("held-out loss over tuned AdamW's")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
