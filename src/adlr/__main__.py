"""The `adlr` command."""

import sys
from importlib.util import find_spec

LAB_MODULES = (
    *("cryptography", "distributed", "filelock", "jinja2", "matplotlib", "PIL", "pooch"),
    *("rich", "safetensors", "sklearn", "tabulate", "tqdm", "typer"),
)


def main() -> None:
    if missing := [name for name in LAB_MODULES if find_spec(name) is None]:
        sys.exit(
            f"The adlr command needs the lab extra ({', '.join(missing)} not found).\n"
            'In a clone of adlr, run: pip install ".[lab]"'
        )
    from adlr.lab import garbage
    from adlr.lab.cli import app

    garbage.search_seldom()
    app(prog_name="adlr")


if __name__ == "__main__":
    main()
