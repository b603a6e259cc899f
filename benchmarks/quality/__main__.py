"""`python -m benchmarks.quality`: makes the runs that its folder lacks, and prints the tables."""

from pathlib import Path
from typing import Annotated, Literal

import pandas as pd
import typer

from adlr.lab.cli.commands import Where
from adlr.lab.errors import short_errors
from benchmarks.quality import tables
from benchmarks.quality.contenders import CONTENDERS, reference_of
from benchmarks.quality.runs import runs_of
from benchmarks.quality.workloads import SETS


@short_errors()
def main(
    set_: Annotated[Literal[tuple(SETS)], typer.Option("--set")] = "unseen-small",
    workload: Annotated[list[str] | None, typer.Option(help="These, and not a set.")] = None,
    optimizer: Annotated[list[str] | None, typer.Option(help=", ".join(CONTENDERS))] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    published: Annotated[bool, typer.Option(help="Show the runs behind the docs.")] = False,
    out: Path = Path("runs/quality"),
    device: str | None = None,
    workers: int | None = None,
):
    workloads, names = workload or list(SETS[set_]), optimizer or ["adlr-auto"]
    names = sorted({*names, *map(reference_of, names)})
    if published:
        runs = pd.read_csv(Path(__file__).with_name("published.csv"))
    else:
        where = Where(device, workers)
        runs = pd.DataFrame(row for w in workloads for row in runs_of(w, names, seeds, out, where))
        runs.to_csv(out / "runs.csv", index=False, float_format="%.6g")
    runs = runs[runs.workload.isin(workloads) & runs.optimizer.isin(names) & (runs.seed <= seeds)]
    runs = tables.beside_references(runs)
    print(tables.summary(runs), tables.by_workload(runs), sep="\n\n")


if __name__ == "__main__":
    typer.run(main)
