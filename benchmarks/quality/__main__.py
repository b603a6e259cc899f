"""`python -m benchmarks.quality`: makes the runs that its folder lacks, and prints the tables."""

from pathlib import Path
from typing import Annotated, Literal

import pandas as pd
import typer

from adlr.lab.cli.commands import Where
from adlr.lab.errors import short_errors
from benchmarks.quality import tables
from benchmarks.quality.contenders import CONTENDERS, CONTEST, reference_of
from benchmarks.quality.runs import PUBLISHED, runs_of
from benchmarks.quality.workloads import SETS, WORKLOADS

KEY = ["workload", "optimizer", "seed"]


@short_errors()
def main(
    set_: Annotated[Literal[tuple(SETS)], typer.Option("--set")] = "unseen-small",
    workload: Annotated[list[str] | None, typer.Option(help="These, and not a set.")] = None,
    optimizer: Annotated[list[str] | None, typer.Option(help=", ".join(CONTENDERS))] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    published: Annotated[
        bool, typer.Option(help="Train only what --optimizer names, and add the published runs.")
    ] = False,
    out: Path = Path("runs/quality"),
    device: str | None = None,
    workers: int | None = None,
):
    workloads = workload or list(SETS[set_])
    references = {WORKLOADS[name].against or name for name in workloads}
    plan = dict.fromkeys(workloads, optimizer or ([] if published else CONTEST))
    for name in [] if published else references:
        plan[name] = [*plan.get(name, []), *map(reference_of, optimizer or CONTEST)]
    where, rows = Where(device, workers), []
    for name, names in plan.items():
        rows += runs_of(name, sorted({*names}), seeds, out, where) if names else []
        if rows:
            pd.DataFrame(rows).to_csv(out / "runs.csv", index=False, float_format="%.6g")
    runs = pd.concat([pd.DataFrame(rows), pd.read_csv(PUBLISHED) if published else None])
    runs = runs[runs.workload.isin({*workloads, *references}) & (runs.seed <= seeds)]
    runs = tables.beside_references(runs.drop_duplicates(KEY))
    print(tables.summary(runs[runs.workload.isin(workloads)]), tables.by_workload(runs), sep="\n\n")
    if "validation" in runs and len(contest := tables.contest(runs)):
        print(f"\n{contest.to_markdown(disable_numparse=True)}")


if __name__ == "__main__":
    typer.run(main)
