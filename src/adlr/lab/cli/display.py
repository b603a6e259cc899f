"""Progress bars, tables and notes for the terminal."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import rich.progress as bars
import rich.table
from rich.console import Console

from adlr.lab.results import Result, duration, is_dead, overlap_warning, score
from adlr.lab.settings import Run, Setup
lazy from adlr.lab.report.tables import Grid
lazy from adlr.lab.run.trainer import News, Trainer
lazy from adlr.lab.study.workers import Workers

LOG_SECONDS = (5, 300)  # between lines of progress in a file: at first, and in the end
RESTARTED = (
    "starts again: its code has changed, or its task keeps state outside the model's state_dict."
)


def note(text: str) -> None:
    if text:
        print(text, flush=True)


@contextmanager
def _bar() -> Iterator[Callable[[str, float, float], None]]:
    console, start = Console(stderr=True), time.monotonic()
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(bar_width=None)
    left = bars.TaskProgressColumn(), bars.TimeRemainingColumn(elapsed_when_finished=True)
    bar = bars.Progress(*columns, *left, console=console, refresh_per_second=2)
    task, due = bar.add_task(""), start + LOG_SECONDS[0]

    def show(text: str, done: float, total: float) -> None:
        nonlocal due
        bar.update(task, description=text, completed=done, total=total)
        if not console.is_terminal and (now := time.monotonic()) > due:  # a bar would show nothing
            console.print(bar)
            due = now + min(now - start, LOG_SECONDS[1])

    with bar:
        yield show


@contextmanager
def run_bar(trainer: Trainer) -> Iterator[Callable[[News], None]]:
    def show(news: News | None = None) -> None:
        if news and news.restarted:
            note(f"The run {RESTARTED}")
        last = {
            name: curve["values"][-1] for name, curve in trainer.curves.items() if curve["steps"]
        }
        forms = {"loss": "loss {:.3g}", "test_accuracy": "accuracy {:.1%}", "lr": "rate {:.1e}"}
        numbers = [form.format(last[name]) for name, form in forms.items() if name in last]
        text = "  ".join([trainer.run.method.label, *numbers])
        update(text, trainer.step_count, trainer.run.setup.steps)

    with _bar() as update:
        yield show
        show()


@contextmanager
def study_bar(workers: Workers) -> Iterator[Callable[[Run, News, int], None]]:
    reached: dict[Run, int] = {}
    finished, estimated = 0, False

    def show(run: Run, news: News, left: int) -> None:
        nonlocal finished, estimated
        if news.restarted:
            note(f"{run.name} {RESTARTED}")
        reached[run], steps = news.step, run.setup.steps
        if news.result:
            finished, _ = finished + 1, reached.pop(run)
        underway = sum(reached.values())
        if not (estimated or run.setup.search) and news.seconds > 5 and left:
            pace, estimated = news.seconds / news.step / min(left, workers.count() or 1), True
            note(f"About {duration((left * steps - underway) * pace)} for {left:,} runs.")
            note("Ctrl-C stops, and the same command goes on.")
        total = finished + left
        update(f"{finished} of {total} runs", finished * steps + underway, total * steps)

    with _bar() as update:
        yield show


def print_result(result: Result, setup: Setup, path: Path) -> None:
    end, best = (score(result, setup, f"test_{setup.metric}", best) for best in (False, True))
    if end is None:
        note(f"Diverged by step {result['steps_done']}: {path}")
        return
    form = ".1%" if setup.metric == "accuracy" else ".4g"
    also = f", and {best:{form}} at the best validation check" * bool(setup.validation)
    note(f"Test {setup.metric} {end:{form}}{also}: {path}")
    note("This run is dead: it ended no better than chance." * is_dead(result, setup))
    note(overlap_warning(setup))


def print_report(answer: Sequence[str], grids: Sequence[Grid]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    plain = str.maketrans({"±": "+/-"} if console.options.ascii_only else {})
    console.print("", *answer, sep="\n")
    for grid in grids:
        view = rich.table.Table(*grid.header, box=None, pad_edge=False)
        for column in view.columns:
            column.overflow = "fold"  # a number is never cut short
        for row in grid.rows:
            view.add_row(*(text.translate(plain) for text in row))
        console.print(f"\n{grid.title}")
        console.print(view)
        console.print(" ".join(grid.notes).translate(plain))
