"""A user's task, from a function in their own Python file."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

import cloudpickle
from torch import nn

from adlr.lab import randomness
from adlr.lab.errors import InputError
from adlr.lab.task import Task
from adlr.lab.tasks.identity import fingerprint

MODULE = "adlr_own_task"


def load(source: str) -> tuple[Task, list[str]]:
    """Calls `FILE.py:FUNCTION`. Also gives what identifies it: its code and starting weights."""
    file, _, name = source.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"--task takes FILE.py:FUNCTION, with a file that exists, not {source}")
    randomness.seed(0)  # data that the code draws must be the same when a study goes on
    module = _execute(path)
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{file} has no function {name}")
    if not isinstance(task := function(), Task):
        raise InputError(f"{source} must return an adlr.lab.task.Task, not {type(task).__name__}")
    if isinstance(task.model, nn.Module):
        raise InputError("a Task's model must build a new module, as `lambda: Net()` does")
    model = task.model()  # before the modules are listed, as this may import more
    if any(w.requires_grad for w in {*model.parameters()} & {*task.model().parameters()}):
        raise InputError("a Task's model must build a new module each time, to follow the seed")
    modules = [module, *_modules_in(path.parent)]
    for own in modules:
        cloudpickle.register_pickle_by_value(own)  # workers need not have these files
    code = [Path(str(own.__file__)).read_text("latin1") for own in modules]
    return task, [name, fingerprint([*model.parameters(), *model.buffers()], code)]


def _execute(path: Path) -> ModuleType:
    spec = spec_from_file_location(MODULE, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script
    # A lazy import could not be copied, nor its file be counted as the task's code.
    sys.set_lazy_imports_filter(lambda by, *_: by != MODULE and not _is_in(by or "", path.parent))
    spec.loader.exec_module(module)
    return module


def _modules_in(folder: Path) -> list[ModuleType]:
    return [sys.modules[name] for name in sorted(sys.modules) if _is_in(name, folder)]


def _is_in(name: str, folder: Path) -> bool:
    """Whether this module is from the folder itself, and not from an environment inside it."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    # As strings, since `is_relative_to` is slow for thousands of modules.
    stem, root = str(file).rpartition(".")[0], str(folder / name.partition(".")[0])
    return stem == root or stem.startswith(root + os.sep)
