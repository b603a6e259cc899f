"""A study's report, from its stored results alone: one HTML page, and parts for other uses."""

from pathlib import Path

from filelock import FileLock
from jinja2 import Environment, PackageLoader, StrictUndefined

from adlr.lab import store
from adlr.lab.errors import InputError
from adlr.lab.report import exports, figures, tables
from adlr.lab.stats import Table

PAGE, PARTS, LOCK = "report.html", "report", ".report.lock"


def publish(folder: Path) -> list[tables.Grid]:
    study = store.read_study(folder)
    if not study.results:
        raise InputError(f"none of the {study.planned} runs in {folder} has finished yet")
    table = Table.of(study.results, study.setup.metric)
    grids = tables.grids(study, table)
    charts = figures.charts(table, study.setup.metric)
    pages = Environment(
        loader=PackageLoader(__name__, ""), autoescape=True, undefined=StrictUndefined
    )
    page = pages.get_template("page.html").render(
        setup=study.setup,
        grids=grids,
        styles=figures.styles(table),
        plots={chart.title: figures.for_page(chart) for chart in charts.values()},
        versions=sorted({pair for run in study.results for pair in run["versions"].items()}),
    )
    parts = {
        "table.md": exports.markdown(grids),
        "table.tex": exports.latex(grids),
        "table.csv": exports.cells_csv(table, study.setup.metric),
        "runs.csv": exports.runs_csv(table),
        **{f"{name}.svg": figures.standalone(chart, table) for name, chart in charts.items()},
    }
    with FileLock(folder / LOCK):
        for name, content in parts.items():
            store.write(folder / PARTS / name, content)
        store.write(folder / PAGE, page)
    return grids
