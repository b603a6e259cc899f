"""A study's report, from its stored results alone: one HTML page, and parts for other uses."""

from itertools import chain
from pathlib import Path

from filelock import FileLock
from jinja2 import Environment, PackageLoader, StrictUndefined

from adlr.lab.errors import InputError
from adlr.lab.report import exports, figures, tables
from adlr.lab.report.answer import answer
from adlr.lab.report.stats import Table
from adlr.lab.study import store

PAGE, PARTS, LOCK = "report.html", "report", ".report.lock"


def publish(folder: Path) -> tuple[list[str], list[tables.Grid]]:
    if not (study := store.find_study(folder)):
        raise InputError(f"{folder} holds no results of adlr")
    if not (table := Table(study)).rows:
        raise InputError(f"none of the runs that {folder} will report on has finished yet")
    sentences, grids, charts = answer(study, table), tables.grids(table), figures.charts(table)
    plots = {c.title: figures.for_page(c) for name, c in charts.items() if name != "overview"}
    pages = Environment(
        loader=PackageLoader(__name__, ""), autoescape=True, undefined=StrictUndefined
    )
    page = pages.get_template("page.html").render(
        setup=study.setup,
        answer=sentences,
        grids=grids,
        keys=figures.keys(table),
        plots={"Curves": list(chain(*plots.values()))} if study.setup.search else plots,
        versions=sorted({pair for r in study.results.values() for pair in r["versions"].items()}),
    )
    parts = {
        "table.md": exports.markdown(sentences, grids),
        "table.tex": exports.latex(grids),
        "table.csv": exports.cells_csv(table),
        "runs.csv": exports.runs_csv(table),
        **{f"{name}.svg": figures.standalone(chart, table) for name, chart in charts.items()},
    }
    with FileLock(folder / LOCK):
        for name, content in parts.items():
            store.write(folder / PARTS / name, content)
        store.write(folder / PAGE, page)
    return sentences, grids
