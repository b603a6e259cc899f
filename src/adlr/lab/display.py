"""Progress bars, tables and notes for the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import rich.progress as bars
import rich.table
from rich.console import Console

from adlr.lab.settings import Run
from adlr.lab.store import Result
lazy from adlr.lab.data.pictures import Pictures
lazy from adlr.lab.report.tables import Grid
lazy from adlr.lab.train import Progress

NAMED = 10  # classes
UNITS = {"days": 86_400, "hours": 3_600, "minutes": 60}


def note(text: str) -> None:
    print(text, flush=True)


def _bar() -> bars.Progress:
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=None),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=2,
        speed_estimate_period=600,
    )


@contextmanager
def run_bar(run: Run) -> Iterator[Callable[[Progress], None]]:
    with _bar() as bar:
        task = bar.add_task(run.method.label, total=run.setup.steps)

        def show(now: Progress) -> None:
            accuracy = "-" if now.accuracy is None else f"{now.accuracy:.1%}"
            numbers = f"loss {now.loss:.3g}  accuracy {accuracy}  rate {now.lr:.1e}"
            bar.update(task, completed=now.step, description=f"{run.method.label}  {numbers}")

        yield show


@contextmanager
def sweep_bar(runs: int, steps: int) -> Iterator[Callable[[Run, int], None]]:
    reached: dict[str, int] = {}
    finished = 0
    with _bar() as bar:
        task = bar.add_task(f"0 of {runs} runs", total=runs * steps)

        def show(run: Run, step: int) -> None:
            nonlocal finished
            finished += step == steps
            gained, reached[run.name] = step - reached.get(run.name, 0), step
            bar.update(task, advance=gained, description=f"{finished} of {runs} runs")

        yield show


def print_data(pictures: Pictures) -> None:
    """So that a folder that was misread is noticed at once."""
    shown = ", ".join(pictures.classes[:NAMED]) + ", ..." * (len(pictures.classes) > NAMED)
    count, _, height, width = pictures.train.inputs.shape
    note(
        f"{pictures.name}: {count:,} training and {len(pictures.test.targets):,} test pictures of "
        f"{width} x {height}, in {len(pictures.classes)} classes ({shown})"
    )


def print_estimate(runs: int, seconds: float, workers: int) -> None:
    unit = next((name for name, size in UNITS.items() if seconds >= 2 * size), "seconds")
    work = f"{runs:,} run{'s' * (runs != 1)} on {workers} worker{'s' * (workers != 1)}"
    note(f"About {seconds / UNITS.get(unit, 1):.0f} {unit} for {work}.")
    note("Ctrl-C stops, and the same command goes on.")


def print_result(result: Result, path: Path) -> None:
    if result["diverged"]:
        note(f"Diverged by step {result['steps_done']}: {path}")
    elif result["test_accuracy"] is None:
        note(f"Test loss {result['test_loss']:.4g}: {path}")
    else:
        note(f"Test accuracy {result['test_accuracy']:.1%}: {path}")


def print_grid(grid: Grid) -> None:
    view = rich.table.Table(*grid.header, box=None, pad_edge=False)
    for column in view.columns:
        column.overflow = "fold"  # a number is never cut short
    for row in grid.rows:
        view.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    for part in (f"\n{grid.title}", view, *grid.notes):
        console.print(part)
