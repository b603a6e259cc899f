"""A folder of pictures with a subfolder per class, with or without `train/` and `test/`."""

import random
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import torch

from adlr.lab.data import decoding
from adlr.lab.data.pictures import Pictures, require_room
from adlr.lab.errors import InputError
from adlr.lab.task import Split

Classes = dict[str, list[Path]]

TRAIN = ("train", "training")
TEST = ("test", "testing", "val", "valid", "validation")  # the first that is there
HELD_OUT = 0.2
KEPT_SIDE, DEFAULT_SIDE = 128, 64
CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
# With these a file that cannot be read is an error; with others it is taken for no picture.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".avif", ".heic", ".heif", ".jxl", ".jp2", ".dng"),
}


def read(root: Path, size: int | None) -> Pictures:
    train, test = _splits(root)
    classes = tuple(sorted(train))
    labelled = [
        [(path, label) for label, name in enumerate(classes) for path in split.get(name, [])]
        for split in (train, test)
    ]
    paths = [path for split in labelled for path, _ in split]
    if size:
        require_room(root, (len(paths), 3, size, size))
    first, *others = set(decoding.sizes(paths))
    kept = not size and not others and max(first) <= KEPT_SIDE
    shape = (3, *first) if kept else (3, size or DEFAULT_SIDE, size or DEFAULT_SIDE)
    require_room(root, (len(paths), *shape))
    parts = decoding.pixels(paths, shape).split([len(split) for split in labelled])
    labels = (torch.tensor([label for _, label in split]) for split in labelled)
    return Pictures(root.resolve().name, classes, *map(Split, parts, labels))


def _splits(root: Path) -> tuple[Classes, Classes]:
    folders = {path.name.lower(): path for path in _entries(root) if path.is_dir()}
    train_folder = next((folders[name] for name in TRAIN if name in folders), None)
    # Beside the classes themselves, a folder is a split only if it holds some of those classes.
    named = [folders[name] for name in TEST if name in folders]
    apart = [
        folder
        for folder in named
        if train_folder or any(path.name.lower() in folders for path in _entries(folder))
    ]
    train = _classes(train_folder or root, but=apart)
    if len(train) < 2:
        raise InputError(
            f"{train_folder or root} needs a subfolder of pictures for each of two or more "
            f"classes, and has {', '.join(train) or 'none'}; nor does it hold CIFAR-10 or IDX files"
        )
    if not apart:
        return _hold_out(root, train)
    if not (test := _classes(apart[0], but=[])):
        raise InputError(f"{apart[0]} has no subfolders of pictures by class: move it away")
    if unknown := test.keys() - train.keys():
        raise InputError(f"{apart[0]} has a class with nothing to train on: {min(unknown)}")
    return train, test


def _hold_out(root: Path, classes: Classes) -> tuple[Classes, Classes]:
    train, test = {}, {}
    for name, paths in classes.items():
        shuffled = random.Random(0).sample(paths, len(paths))
        held = min(len(paths) - 1, max(1, round(HELD_OUT * len(paths))))
        test[name], train[name] = shuffled[:held], shuffled[held:]
    if not any(test.values()):
        raise InputError(f"{root} has one picture of each class, so none is left to test on")
    return train, test


def _classes(folder: Path, but: list[Path]) -> Classes:
    classes: Classes = {}
    for path in _entries(folder):
        if path.is_dir() and path not in but and (pictures := list(_pictures(path))):
            classes.setdefault(_name(path), []).extend(pictures)
    return classes


def _pictures(folder: Path) -> Iterator[Path]:
    for path in _entries(folder):
        if path.is_dir():
            if not folder.resolve().is_relative_to(path.resolve()):  # a link back would never end
                yield from _pictures(path)
        elif path.suffix.lower() in SUFFIXES or (path.is_file() and decoding.is_picture(path)):
            yield path


def _entries(folder: Path) -> list[Path]:
    shown = [p for p in folder.iterdir() if not p.name.startswith(".") and p.name not in CLUTTER]
    return sorted(shown, key=_name)


def _name(path: Path) -> str:
    """Composed, since macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", path.name.encode(errors="replace").decode())
