"""Progress bars and tables for the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import rich.progress as bars
import rich.table
from rich.console import Console

from adlr.lab.stats import Table, rate_label

if TYPE_CHECKING:
    from adlr.lab.train import Progress


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[str, int, "Progress"], None]]:
    """Yields `show(title, steps of earlier runs, progress of this one)`."""
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=None),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with bars.Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task("", total=total)

        def show(title: str, earlier: int, now: "Progress") -> None:
            accuracy = "-" if now.accuracy is None else f"{now.accuracy:.1%}"
            text = f"{title}  loss {now.loss:.3g}  accuracy {accuracy}  rate {now.lr:.1e}"
            bar.update(task, completed=earlier + now.step, description=text)

        yield show
        bar.update(task, completed=total)


def print_table(table: Table) -> None:
    columns: list[float | None] = [*table.rates, None]
    titles = [rate_label(rate) if rate else "needs none" for rate in columns]
    view = rich.table.Table(
        "optimizer", *titles, title="Test accuracy (%) by starting rate", box=None
    )
    for label, row in table.rows.items():
        view.add_row(label, *(str(row.get(rate, "")) for rate in columns))
    Console(markup=False).print(view)
