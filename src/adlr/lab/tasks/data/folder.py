"""A folder of pictures with a subfolder per class, with or without `train/` and `test/`."""

import random
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from adlr.lab.errors import InputError
from adlr.lab.tasks.data import decoding
from adlr.lab.tasks.data.pictures import Labelled, Pictures, require_room

Classes = dict[str, list[Path]]

# Words in a split's name, as in training_set/. Validation serves only if there is no test set.
TRAIN = {"train", "training", "trainset"}
TEST = ({"test", "testing", "testset"}, {"val", "valid", "validation"})
HELD_OUT = 0.2
KEPT_SIDE, DEFAULT_SIDE = 128, 64
CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
# With these a file that cannot be read is an error; with others it is taken for no picture.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".avif", ".heic", ".heif", ".jxl", ".jp2", ".dng", ".tga", ".psd"),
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
    first, *others = set(decoding.sizes(paths, KEPT_SIDE))
    kept = not size and not others and max(first) <= KEPT_SIDE
    shape = (3, *first) if kept else (3, size or DEFAULT_SIDE, size or DEFAULT_SIDE)
    require_room(root, (len(paths), *shape))
    parts = decoding.pixels(paths, shape).split([len(split) for split in labelled])
    labels = (torch.tensor([label for _, label in split]) for split in labelled)
    return Pictures(root.resolve().name, classes, *map(Labelled, parts, labels, strict=True))


def pictures_in(paths: Sequence[Path]) -> list[Path]:
    """Each file, and for each folder the pictures below it."""
    found = {path: list(_pictures(path)) if path.is_dir() else [path] for path in paths}
    if empty := [path for path in paths if not found[path]]:
        raise InputError(f"{empty[0]} holds no pictures")
    return [picture for path in paths for picture in found[path]]


def _splits(root: Path) -> tuple[Classes, Classes]:
    folders = [path for path in _entries(root) if path.is_dir() and any(_pictures(path))]
    trains = [path for path in folders if _named(path, TRAIN) and _has_classes(path)]
    tests = [
        path for words in TEST for path in folders if _named(path, words) and path not in trains
    ]
    if not trains:  # beside classes, test_tube/ is one of them
        names = {_name(path) for path in folders}
        tests = [
            path
            for path in tests
            if any(path.name.lower() in words for words in TEST)
            or any(_name(entry) in names for entry in _entries(path))
        ]
    unread = [path for path in folders if path not in trains[:1] + tests]
    if len(trains) > 1 or (trains and unread and not tests):
        raise InputError(
            f"{trains[0]} looks like the training set, and then {unread[0]} would not be read: "
            "point --data at the folder that holds the classes, or rename one"
        )
    train = _classes(_entries(trains[0]) if trains else unread)
    if len(train) < 2:
        raise InputError(
            f"{(trains or [root])[0]} needs a subfolder of pictures for each of two or more "
            f"classes, and has {', '.join(train) or 'none'}; nor does it hold CIFAR-10 or IDX files"
        )
    if not tests:
        return _hold_out(root, train)
    if not (test := _classes(_entries(tests[0]))):
        raise InputError(f"{tests[0]} has no subfolders of pictures by class: move or rename it")
    if unknown := test.keys() - train.keys():
        raise InputError(f"{tests[0]} has a class with nothing to train on: {min(unknown)}")
    return train, test


def _named(folder: Path, words: set[str]) -> bool:
    return not words.isdisjoint(re.split("[^a-z]+", folder.name.lower()))


def _has_classes(folder: Path) -> bool:
    return any(path.is_dir() and any(_pictures(path)) for path in _entries(folder))


def _hold_out(root: Path, classes: Classes) -> tuple[Classes, Classes]:
    train, test = {}, {}
    for name, paths in classes.items():
        shuffled = random.Random(0).sample(paths, len(paths))
        held = min(len(paths) - 1, max(1, round(HELD_OUT * len(paths))))
        test[name], train[name] = shuffled[:held], shuffled[held:]
    if not any(test.values()):
        raise InputError(f"{root} has one picture of each class, so none is left to test on")
    return train, test


def _classes(entries: list[Path]) -> Classes:
    classes: Classes = {}
    for path in entries:
        if path.is_dir() and (pictures := list(_pictures(path))):
            classes.setdefault(_name(path), []).extend(pictures)
    return classes


def _pictures(folder: Path) -> Iterator[Path]:
    waiting = _entries(folder)[::-1]  # and not recursion, since folders may nest deeper than that
    while waiting:
        if (path := waiting.pop()).is_dir():
            # A link back would never end.
            if not (path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())):
                waiting += _entries(path)[::-1]
        elif path.suffix.lower() in SUFFIXES or (path.is_file() and decoding.is_picture(path)):
            yield path


def _entries(folder: Path) -> list[Path]:
    shown = [p for p in folder.iterdir() if not p.name.startswith(".") and p.name not in CLUTTER]
    return sorted(shown, key=_name)


def _name(path: Path) -> str:
    """Composed, since macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", path.name.encode(errors="replace").decode())
