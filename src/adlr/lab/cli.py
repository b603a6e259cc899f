"""The commands. torch is imported only inside them, so that `--help` is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from adlr.lab.errors import InputError
from adlr.lab.settings import Run

COMPARED = ("adlr:drift", "adlr-adamw", "adlr-muon", "adlr:caffe", "sgd", "adam")
RATES = (1e-2, 1e-3, 1e-4, 1e-5)

app = typer.Typer(
    help="Train with optimizers that find their own learning rate, and compare them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Data = Annotated[
    str, Option(help="digits, cifar10 (downloads once), or an official CIFAR-10 folder or archive.")
]
Model = Annotated[str, Option(help="small, paper or paper-max-pool.")]
Steps = Annotated[int, Option(min=1, help="Optimizer steps in a run.")]
BatchSize = Annotated[int, Option(min=1, help="Pictures in a step.")]
Augment = Annotated[bool, Option("--augment", help="Shift and mirror the pictures.")]
Float32 = Annotated[bool, Option("--float32", help="Never use bfloat16.")]
Gamma = Annotated[float | None, Option(help="For the paper rule.")]


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from error


@app.command()
@short_errors()
def train(
    data: Data = "digits",
    model: Model = "small",
    optimizer: Annotated[str, Option(help="adlr, adlr-adamw, adlr-muon, sgd or adam.")] = "adlr",
    rule: Annotated[str | None, Option(help="For adlr: drift (default), paper or caffe.")] = None,
    lr: Annotated[float, Option(help="The starting rate. The drift rule needs none.")] = 1e-3,
    steps: Steps = 1_000,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For weights and batches.")] = 0,
    out: Annotated[Path | None, Option(help="By default, a folder under runs/.")] = None,
    batch_size: BatchSize = 100,
    augment: Augment = False,
    float32: Float32 = False,
    gamma1: Gamma = None,
    gamma2: Gamma = None,
    gamma3: Gamma = None,
    product: Annotated[str | None, Option(help="For the paper rule: cosine or raw.")] = None,
) -> None:
    """Train one network, and write OUT/result.json."""
    from adlr.lab import display, methods, store, sweep

    given = {"gamma1": gamma1, "gamma2": gamma2, "gamma3": gamma3, "product": product}
    method = methods.choose(optimizer, rule, lr, {k: v for k, v in given.items() if v is not None})
    setup, pictures = sweep.prepare(data, model, steps, batch_size, augment, float32)
    run = Run(setup, method, seed)
    out = out or Path("runs", f"{setup.data}_{model}_steps={steps}_{run.name}")
    with (
        store.claim(out, "train", run.as_json() | {"seed": seed}),
        display.progress_bar(steps) as show,
    ):
        result = sweep.finish(run, pictures, out, partial(show, method.label, 0))
    if result["test_accuracy"] is None:
        typer.echo(f"Diverged by step {result['steps_done']}: {out / store.RESULT}")
    else:
        typer.echo(f"Test accuracy {result['test_accuracy']:.1%}: {out / store.RESULT}")


@app.command()
@short_errors()
def compare(
    out: Annotated[Path, Option(help="The folder for results.")] = Path("runs/compare"),
    data: Data = "digits",
    model: Model = "small",
    optimizer: Annotated[
        list[str] | None,
        Option(help=f"NAME or NAME:RULE; repeat it for more. By default {', '.join(COMPARED)}."),
    ] = None,
    lr: Annotated[
        list[float] | None, Option(help="A starting rate; repeat it. By default 1e-2 to 1e-5.")
    ] = None,
    seeds: Annotated[int, Option(min=1, help="Runs in each cell.")] = 3,
    steps: Steps = 400,
    batch_size: BatchSize = 100,
    augment: Augment = False,
    float32: Float32 = False,
) -> None:
    """Run optimizers x starting rates x seeds, and write OUT/report.html. Run again to resume."""
    from adlr.lab import display, report, stats, store, sweep

    cells = sweep.grid(optimizer or COMPARED, lr or RATES)
    setup, pictures = sweep.prepare(data, model, steps, batch_size, augment, float32)
    runs = [Run(setup, method, seed) for seed in range(seeds) for method in cells]
    with store.claim(out, "compare", asdict(setup)):
        results = []
        with display.progress_bar(len(runs) * steps) as show:
            for index, run in enumerate(runs):
                watch = partial(show, run.method.label, index * steps)
                results.append(sweep.finish(run, pictures, out / "runs" / run.name, watch))
        table = stats.Table.of(results)
        display.print_table(table)
        store.write_text(out / "report.html", report.render(setup, table))
    typer.echo(f"Report: {out / 'report.html'}")
