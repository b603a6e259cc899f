"""Output folders: who may write to one, and the files in it."""

import json
import os
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, cast

from filelock import FileLock, Timeout

from adlr.lab.errors import InputError
from adlr.lab.results import FORMAT, Result, require_format, run_of
from adlr.lab.settings import Run, Setup

CLAIM, LOCK, RUNS = "adlr.json", ".lock", "runs"
RESULT, CHECKPOINT, WEIGHTS = "result.json", "checkpoint.pt", "model.safetensors"


class DamagedError(InputError):
    pass


class Study(NamedTuple):
    command: str
    setup: Setup
    planned: list[str]  # the names of the runs, in the order in which they were asked for
    results: dict[Run, Result]
    foreign: list[Path]  # results that were made with another setup


@contextmanager
def claim(folder: Path, command: str, setup: Setup, runs: Sequence[Run]) -> Iterator[Study]:
    """Holds a folder that is new, empty, or from the same command with the same setup."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file: --out takes a folder")
    folder.mkdir(parents=True, exist_ok=True)
    _earlier_work(folder, command, setup, runs)  # before the lock, which would leave its file
    try:
        with FileLock(folder / LOCK, timeout=0):
            study = _earlier_work(folder, command, setup, runs)._replace(setup=setup)
            plan(folder, study, runs)
            yield study
    except Timeout as error:
        raise InputError(f"another adlr command is writing to {folder}") from error


def plan(folder: Path, study: Study, runs: Sequence[Run]) -> None:
    """Lists these runs and the finished ones, each in the place that it has had."""
    names = dict.fromkeys(run.name for run in [*study.results, *runs])
    study.planned[:] = [name for name in dict.fromkeys([*study.planned, *names]) if name in names]
    owner = {"command": study.command, "setup": asdict(study.setup), "runs": study.planned}
    write_json(folder / CLAIM, {"format": FORMAT, **owner})


def _earlier_work(folder: Path, command: str, setup: Setup, runs: Sequence[Run]) -> Study:
    if all(entry.name.startswith(".") for entry in folder.iterdir()):
        return Study(command, setup, [], {}, [])
    if not (study := find_study(folder)):
        raise InputError(f"{folder} holds other work: choose another --out")
    pairs = {"command": (study.command, command)}
    if command == "train":
        pairs["run"] = study.planned[0], runs[0].name
    # The fingerprint comes last, as it changes with settings that explain more.
    for key in sorted(fields(Setup), key=lambda key: key.name == "fingerprint"):
        if key.compare:
            pairs[key.name] = getattr(study.setup, key.name), getattr(setup, key.name)
    for name, (theirs, ours) in pairs.items():
        if theirs != ours:
            change = f"{name} {theirs} where this has {ours}"
            reason = "other data or code" if name == "fingerprint" else change
            raise InputError(f"{folder} holds other work, with {reason}: choose another --out")
    return study


def find_study(folder: Path) -> Study | None:
    """Whatever is finished. It needs no lock, since a result appears whole."""
    paths = sorted(folder.glob(f"{RUNS}/*/{RESULT}")) or list(folder.glob(RESULT))
    found = {path: cast(Result, _read_json(path, Result.__required_keys__)) for path in paths}
    runs = {path: run_of(result) for path, result in found.items()}
    owner = None
    with suppress(DamagedError, FileNotFoundError):
        owner = _read_json(folder / CLAIM, {"command", "setup", "runs"})
    if owner:
        command, setup, planned = owner["command"], Setup(**owner["setup"]), owner["runs"]
    elif runs:  # each result holds all that the claim did
        command, planned = "train" if paths == [folder / RESULT] else "compare", []
        setup = Counter(run.setup for run in runs.values()).most_common(1)[0][0]
    else:
        return None
    results = {run: found[path] for path, run in runs.items() if run.setup == setup}
    foreign = [path for path, run in runs.items() if run.setup != setup]
    return Study(command, setup, planned or [run.name for run in results], results, foreign)


def run_folder(study: Path, run: Run) -> Path:
    """For a run that is not finished. The result of other code keeps the folder that it has."""
    usual = study / RUNS / run.name
    taken = (usual / RESULT).exists()
    return usual.with_name(f"{run.name}_code={run.method.code}") if taken else usual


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


def _read_json(path: Path, keys: Set[str]) -> dict[str, Any]:
    damaged = DamagedError(f"{path} is damaged, or not adlr's: move it away")
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise damaged from error
    require_format(path, version)
    if not content.keys() >= keys:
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
