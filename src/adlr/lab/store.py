"""Output folders: who may write to one, and the files in it."""

import json
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

from filelock import FileLock, Timeout

from adlr.lab.errors import InputError
from adlr.lab.settings import Run, Setup

FORMAT = 1
CLAIM, LOCK, RUNS = "adlr.json", ".lock", "runs"
RESULT, CHECKPOINT, WEIGHTS = "result.json", "checkpoint.pt", "model.safetensors"
CURVES = ("loss", "lr", "test_accuracy", "test_loss", "validation_accuracy", "validation_loss")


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
    diverged: bool
    # None if the run diverged, or if the task has no such number.
    test_accuracy: float | None
    test_loss: float | None
    validation_accuracy: float | None
    validation_loss: float | None
    curves: dict[str, Curve]


class Study(NamedTuple):
    setup: Setup
    planned: int
    results: list[Result]  # in the order in which they were first asked for


@contextmanager
def claim(folder: Path, command: str, runs: Sequence[Run]) -> Iterator[None]:
    """Holds a folder that is new, empty, or from the same command with the same setup."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file: --out takes a folder")
    folder.mkdir(parents=True, exist_ok=True)
    _earlier_runs(folder, command, runs)  # before the lock too, which would leave its file behind
    try:
        with FileLock(folder / LOCK, timeout=0):
            names = [*_earlier_runs(folder, command, runs), *(run.name for run in runs)]
            owner = {"command": command, "setup": asdict(runs[0].setup)}
            write_json(folder / CLAIM, {"format": FORMAT, **owner, "runs": [*dict.fromkeys(names)]})
            yield
    except Timeout as error:
        raise InputError(f"another adlr command is writing to {folder}") from error


def _earlier_runs(folder: Path, command: str, runs: Sequence[Run]) -> list[str]:
    if not (folder / CLAIM).exists():
        if any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise InputError(f"{folder} holds other work: choose another --out")
        return []
    found = _read_json(folder / CLAIM, ("command", "setup", "runs"))
    theirs = {"command": found["command"], **asdict(Setup(**found["setup"]))}
    ours = {"command": command, **asdict(runs[0].setup)}
    if command == "train":
        theirs["run"], ours["run"] = found["runs"][0], runs[0].name
    if ours["fingerprint"] == theirs["fingerprint"]:
        ours["data"] = theirs["data"]  # its folder may have been renamed
    # The fingerprint comes last, as it changes with settings that explain more.
    for key in sorted(ours, key=lambda key: key == "fingerprint"):
        if theirs[key] != ours[key]:
            change = f"{key} {theirs[key]} where this has {ours[key]}"
            reason = "other data or code" if key == "fingerprint" else change
            raise InputError(f"{folder} holds other work, with {reason}: choose another --out")
    return list(found["runs"])


def read_study(folder: Path) -> Study:
    """Whatever is finished. It needs no lock, since a result appears whole."""
    if not (folder / CLAIM).exists():
        raise InputError(f"{folder} holds no results of adlr: it has no {CLAIM}")
    found = _read_json(folder / CLAIM, ("command", "setup", "runs"))
    folders = [run_folder(folder, name) for name in found["runs"]]
    results = map(read_result, [folder] if found["command"] == "train" else folders)
    return Study(Setup(**found["setup"]), len(folders), [result for result in results if result])


def run_folder(study: Path, name: str) -> Path:
    return study / RUNS / Path(name).name


def read_result(folder: Path) -> Result | None:
    path = folder / RESULT
    return cast(Result, _read_json(path, [*Result.__annotations__])) if path.exists() else None


def write_result(folder: Path, result: Result) -> None:
    write_json(folder / RESULT, result)
    (folder / CHECKPOINT).unlink(missing_ok=True)


def read_checkpoint(folder: Path) -> bytes | None:
    if not (path := folder / CHECKPOINT).exists():
        return None
    content = path.read_bytes()
    try:
        if zipfile.ZipFile(BytesIO(content)).testzip():  # torch itself skips these checksums
            raise zipfile.BadZipFile
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is damaged: delete it, and that run starts again") from error
    return content


def require_format(path: Path | str, version: int) -> None:
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, and this adlr reads {FORMAT}: upgrade adlr")


def _read_json(path: Path, keys: Sequence[str]) -> dict[str, Any]:
    damaged = InputError(f"{path} is damaged, or not adlr's: move it away")
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise damaged from error
    require_format(path, version)
    if not content.keys() >= {*keys}:
        raise damaged
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write(path, json.dumps(content, allow_nan=False) + "\n")


def write(path: Path, content: str | bytes) -> None:
    """Whole or not at all, also through a crash or a full disk."""
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error
