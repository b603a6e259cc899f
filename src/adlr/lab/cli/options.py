"""The options that commands share, from flags or from a TOML file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from adlr.lab.errors import InputError, short_errors
from adlr.lab.settings import NAMED_DATA

PATHS = ("data", "task", "out")


@short_errors()
def read_config(context: typer.Context, path: Path | None) -> None:
    """Makes the file's settings the defaults, so that flags win and both are checked alike."""
    if path is None:
        return
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from error
    options = {option.name: option for option in context.command.params if option.name != "config"}
    defaults: dict[str, Any] = dict(context.default_map or {})
    for key, value in settings.items():
        if (option := options.get(name := key.replace("-", "_"))) is None:
            raise InputError(f"{path}: {key} is none of {', '.join(map(str, options))}")
        if value in ([], "") or isinstance(value, dict if option.multiple else dict | list):
            wanted = "one value, or a list of them" if option.multiple else "one value"
            raise InputError(f"{path}: {key} takes {wanted}")
        if name in PATHS and not (name == "data" and value in NAMED_DATA):
            value = path.parent / Path(str(value)).expanduser()
        values = value if isinstance(value, list) else [value]
        defaults[name] = list(map(str, values)) if option.multiple else str(value)
    context.default_map = defaults


Config = Annotated[
    Path | None,
    Option(help="A TOML file of these options. Flags win.", callback=read_config, is_eager=True),
]
Data = Annotated[
    str,
    Option(
        help="digits; cifar10 (downloads once); a CIFAR-10 folder or archive; a folder of IDX "
        "files; or a folder with a subfolder of pictures per class."
    ),
]
Model = Annotated[str, Option(help="small, paper or paper-max-pool.")]
OwnTask = Annotated[
    str | None, Option(help="FILE.py:FUNCTION, which gives a model, data and loss of your own.")
]
Size = Annotated[
    int | None,
    Option(min=1, max=1_024, help="The side to which a folder's pictures are stretched."),
]
Steps = Annotated[int, Option(min=1, help="Optimizer steps in a run.")]
BatchSize = Annotated[
    int | None, Option(min=1, help="Examples in a step. By default a DataLoader's own, or 100.")
]
Device = Annotated[
    str | None,
    Option(help="As torch names it: cpu, cuda, cuda:1. By default a GPU, if there is one."),
]
Augment = Annotated[bool, Option(help="Shift and mirror the pictures.")]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16"], Option(help="auto takes bfloat16 where it pays here.")
]
Tests = Annotated[int, Option(min=1, max=1_000, help="How often a run is scored.")]
Validation = Annotated[
    float, Option(min=0, max=0.5, help="The part of the training data that picks the best setting.")
]
Anneal = Annotated[
    bool, Option(help="Warm up and decay the optimizers that do not anneal by themselves.")
]
CheckpointEvery = Annotated[float, Option(min=0, help="Seconds of training between checkpoints.")]
