"""The commands. What needs torch is imported lazily, so that `--help` is quick."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from adlr.lab import published
from adlr.lab.cli import options
from adlr.lab.errors import InputError, short_errors
from adlr.lab.settings import Request
lazy from adlr.lab import weights
lazy from adlr.lab.cli import commands, display
lazy from adlr.lab.report import publish
lazy from adlr.lab.run import methods
lazy from adlr.lab.tasks.data.folder import pictures_in

COMPARED = ["adlr-auto", "adamw", "sgd"]
OPTIMIZERS = (
    "NAME[:RULE][,option=value...]. The names: adlr-auto, adlr, adlr-adamw, adlr-muon, sgd, "
    "adam, adamw, adagrad, adadelta, muon, prodigy, schedule-free, or a class's import path."
)

app = typer.Typer(
    help="Train with optimizers that find their own learning rate, and compare them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _request(context: typer.Context) -> Request:
    names = {field.name for field in fields(Request)}
    return Request(**{name: value for name, value in context.params.items() if name in names})


@app.command()
@short_errors()
def train(
    context: typer.Context,
    data: options.Data = Request.data,
    model: options.Model = Request.model,
    task: options.OwnTask = None,
    optimizer: Annotated[
        str | None, Option(help=f"{OPTIMIZERS} By default adlr-auto, or with --rule, adlr.")
    ] = None,
    rule: Annotated[str | None, Option(help="For adlr: drift (default), paper or caffe.")] = None,
    lr: Annotated[float, Option(help="The starting rate. The drift rule needs none.")] = 1e-3,
    steps: options.Steps = Request.steps,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For weights and batches.")] = 0,
    out: Annotated[Path | None, Option(help="By default, a folder under runs/.")] = None,
    size: options.Size = None,
    batch_size: options.BatchSize = None,
    augment: options.Augment = False,
    anneal: options.Anneal = False,
    precision: options.Precision = "auto",
    validation: options.Validation = 0.0,
    tests: options.Tests = Request.tests,
    device: options.Device = None,
    checkpoint_every: options.CheckpointEvery = 30,
    config: options.Config = None,
) -> None:
    """Train one network; write its result and its weights."""
    entry = methods.entry(optimizer or ("adlr" if rule else "adlr-auto"), [lr], rule)
    if len(entry.rates) > 1:
        raise InputError("train takes one rate: compare takes several")
    commands.train(
        _request(context),
        entry,
        seed,
        out,
        commands.Where(device, checkpoint_seconds=checkpoint_every),
    )


@app.command(
    "paper",
    help="The paper's experiment: compare, with its protocol.",
    context_settings={"default_map": published.PROTOCOL},
)
@app.command()
@short_errors()
def compare(
    context: typer.Context,
    out: Annotated[Path, Option(help="The folder for results.")] = Path("runs/compare"),
    data: options.Data = Request.data,
    model: options.Model = Request.model,
    task: options.OwnTask = None,
    optimizer: Annotated[list[str], Option(help=f"{OPTIMIZERS} Repeat it for more.")] = COMPARED,
    lr: Annotated[
        list[float] | None, Option(help="A rate from which the search begins. Repeat it for more.")
    ] = None,
    search: Annotated[
        bool, Option(help="Search each rate on one seed; or else run every --lr on every seed.")
    ] = True,
    seeds: Annotated[int, Option(min=1, max=100_000, help="Reported runs of each optimizer.")] = 4,
    steps: options.Steps = 400,
    size: options.Size = None,
    batch_size: options.BatchSize = None,
    augment: options.Augment = False,
    anneal: options.Anneal = True,
    precision: options.Precision = "auto",
    validation: options.Validation = 0.1,
    tests: options.Tests = Request.tests,
    workers: Annotated[
        int | None, Option(min=1, help="Local processes. By default one per GPU, or per core.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(help="The address of a Dask scheduler on a network that you trust.")
    ] = None,
    device: options.Device = None,
    checkpoint_every: options.CheckpointEvery = 30,
    config: options.Config = None,
) -> None:
    """Tune each rival, set it against adlr over several seeds, and report."""
    entries = [methods.entry(text, lr or ([] if search else published.RATES)) for text in optimizer]
    where = commands.Where(device, workers, scheduler, checkpoint_every)
    commands.compare(_request(context), entries, seeds, out, where)
    report(out)


@app.command()
@short_errors()
def report(
    folder: Annotated[Path, Argument(help="A study, finished or not.")] = Path("runs/compare"),
) -> None:
    """Write the report from stored results alone."""
    display.print_report(*publish(folder))
    typer.echo(f"\nReport: {folder / 'report.html'}")


@app.command()
@short_errors()
def predict(
    run: Annotated[Path, Argument(help="The folder that train wrote.")],
    pictures: Annotated[list[Path], Argument(help="Picture files, or folders of them.")],
) -> None:
    """Name the class of each picture, with a trained network."""
    model, pictures = weights.load(run), pictures_in(pictures)
    for path, found in zip(pictures, weights.predict(model, pictures), strict=True):
        typer.echo(f"{path}\t{found.label}\t{found.probability:.3f}")
