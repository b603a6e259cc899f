"""Output folders: who may write to one, and the files in it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict, cast

from filelock import FileLock, Timeout

from adlr.lab.errors import InputError

FORMAT = 1
CLAIM, LOCK, RESULT = "adlr.json", ".lock", "result.json"


class Curve(TypedDict):
    steps: list[int]
    values: list[float]


class Result(TypedDict):
    format: int
    settings: dict[str, Any]
    seed: int
    versions: dict[str, str]
    device: str
    seconds: float
    steps_done: int
    test_accuracy: float | None  # a fraction; None if the run diverged
    curves: dict[str, Curve]


@contextmanager
def claim(folder: Path, command: str, settings: dict[str, Any]) -> Iterator[None]:
    """Holds a folder that is new, empty, or from the same command with the same settings."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file: --out takes a folder")
    folder.mkdir(parents=True, exist_ok=True)
    wanted = {"command": command, **settings}
    _require_free(folder, wanted)  # before the lock too, which would leave its file behind
    try:
        with FileLock(folder / LOCK, timeout=0):
            _require_free(folder, wanted)
            write_json(folder / CLAIM, {"format": FORMAT, **wanted})
            yield
    except Timeout as error:
        raise InputError(f"another adlr command is writing to {folder}") from error


def _require_free(folder: Path, wanted: dict[str, Any]) -> None:
    if not (folder / CLAIM).exists():
        if any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise InputError(f"{folder} holds other work: choose another --out")
        return
    found = _read_json(folder / CLAIM)
    for key, value in wanted.items():
        if found.get(key) != value:
            raise InputError(
                f"{folder} holds other work, with {key} {found.get(key)} where this has {value}: "
                "choose another --out"
            )


def read_result(folder: Path) -> Result | None:
    path = folder / RESULT
    return cast(Result, _read_json(path)) if path.exists() else None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or not adlr's: move it away") from error
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, and this adlr reads {FORMAT}: upgrade adlr")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    """Whole or not at all, also through a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
