"""One HTML page that needs no other file."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from adlr.lab.report import figures
from adlr.lab.settings import Setup
from adlr.lab.stats import Table, rate_label


def render(setup: Setup, table: Table) -> str:
    pages = Environment(
        loader=PackageLoader(__name__, ""), autoescape=True, undefined=StrictUndefined
    )
    runs = [run for row in table.rows.values() for cell in row.values() for run in cell.runs]
    return pages.get_template("page.html").render(
        setup=setup,
        table=table,
        rate_label=rate_label,
        seeds=len({run["seed"] for run in runs}),
        versions=runs[0]["versions"],
        styles=figures.styles(table),
        plots={name: figures.panels(table, name) for name in figures.AXES},
    )
