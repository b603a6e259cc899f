"""The `adlr` command."""

import gc
import sys
from importlib.util import find_spec
from io import TextIOWrapper
from typing import cast

LAB_MODULES = (
    *("distributed", "filelock", "jinja2", "matplotlib", "PIL", "pooch"),
    *("rich", "safetensors", "sklearn", "tabulate", "tqdm", "typer"),
)


def main() -> None:
    if missing := [name for name in LAB_MODULES if find_spec(name) is None]:
        sys.exit(
            f"The adlr command needs the lab extra ({', '.join(missing)} not found).\n"
            'In a clone of adlr, run: pip install ".[lab]"'
        )
    from adlr.lab.cli import app

    gc.set_threshold(*gc.get_threshold()[:2], 1_000)  # full collections slow imports by a third
    for stream in (sys.stdout, sys.stderr):  # a terminal may lack a name's letters
        cast(TextIOWrapper, stream).reconfigure(errors="backslashreplace")
    app(prog_name="adlr")


if __name__ == "__main__":
    main()
