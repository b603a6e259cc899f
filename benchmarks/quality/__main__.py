"""`python -m benchmarks.quality`: runs what results.jsonl lacks, and prints the tables."""

from pathlib import Path
from typing import Annotated, Literal

import torch
import typer

from benchmarks.quality import results, sensitivity, tables
from benchmarks.quality.contenders import AUTO, CONTENDERS, OURS, VARIANTS, WRAPPABLE
from benchmarks.quality.protocol import Protocol
from benchmarks.quality.workloads import TIERS, WORKLOADS


def main(
    tier: Literal["real", "awkward", "small"] = "real",
    split: Literal["develop", "report"] = "report",
    workload: Annotated[list[str] | None, typer.Option(help="These, and not a tier.")] = None,
    optimizer: Annotated[
        list[str] | None, typer.Option(help=", ".join([AUTO, *CONTENDERS]))
    ] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    rerun_ours: Annotated[bool, typer.Option(help="After a change to adlr itself.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Plot loss against starting rate here.")] = None,
):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    workloads = workload or list(TIERS[tier][split])
    names = optimizer or ["adamw", AUTO, "adlr-adamw"]
    if rerun_ours:
        results.forget(workloads, OURS | VARIANTS)
    protocol = Protocol(seeds)
    scratch = [w for w in workloads if not WORKLOADS[w].pretrained]
    sections = {
        "Workloads": tables.settings(workloads),
        "Over tuned AdamW": tables.summary(protocol, workloads, [n for n in names if n != "adamw"]),
    }
    if "adlr-muon-half" in names:
        sections["From scratch alone"] = tables.summary(protocol, scratch, ["adlr-muon-half"])
    wrapped = [(f"adaptive-{name}", name) for name in WRAPPABLE]
    for ours, reference in (("adlr-muon", "muon"), ("adlr-sgd", "sgd"), *wrapped):
        if {ours, reference} <= set(names):
            sections[f"Over tuned {reference}"] = tables.summary(
                protocol, workloads, [ours], reference
            )
    if variants := [name for name in names if name in VARIANTS]:
        sections["Over adlr-adamw"] = tables.summary(protocol, workloads, variants, "adlr-adamw")
    for first in range(0, len(names), 4):
        chosen = names[first : first + 4]
        sections[f"By workload: {', '.join(chosen)}"] = tables.by_workload(
            protocol, workloads, chosen
        )
    if plot:
        sensitivity.plot(protocol, plot)
    print(*(f"## {title}\n\n{table}" for title, table in sections.items()), sep="\n\n")


typer.run(main)
