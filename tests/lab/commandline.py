"""Runs the command, and reads what it wrote."""

import json
import shlex
from pathlib import Path

from typer.testing import CliRunner

from adlr.lab.cli import app

SMALL = "compare --steps 20 --seeds 2 --lr 1e-2 --lr 1e9 --optimizer sgd --optimizer adlr"


def adlr(command, *paths, status=0):
    arguments = [*shlex.split(command), *map(str, paths)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def results(folder):
    return {p.parent.name: json.loads(p.read_text()) for p in Path(folder).rglob("result.json")}


def numbers(folder):
    """All of each result but its duration."""
    return {name: result | {"seconds": None} for name, result in results(folder).items()}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
