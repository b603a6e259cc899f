"""Runs the Python examples of the docs, so that the tests and the docs cannot part ways."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def examples(page, heading):
    section = (ROOT / page).read_text("utf-8").split(f"# {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def run_example(page, heading, **names):
    """Gives the names that the section's first example leaves behind."""
    exec(examples(page, heading)[0], names)
    return names


def run_recipe(framework, **names):
    lines = examples("docs/frameworks.md", framework)[0].splitlines()
    assert sum(map(bool, lines)) <= 5
    return run_example("docs/frameworks.md", framework, **names)
