"""A folder with the four IDX files of Fashion-MNIST (Xiao, Rasul and Vollgraf), or of MNIST."""

import gzip
import hashlib
import math
import re
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from adlr.lab.errors import InputError
from adlr.lab.tasks.data.pictures import Labelled, Pictures, require_room

FILE = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(\.gz)?$", re.IGNORECASE)
UNSIGNED_BYTES = 0x800
FASHION_LABELS_MD5 = "3236f6424fc25388b2834cb19942cf7e"  # of the training labels, without header
FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def recognises(path: Path) -> bool:
    return path.is_dir() and bool(_files(path))


def read(folder: Path) -> Pictures:
    files = _files(folder)
    splits = []
    for split in ("train", "t10k"):
        if missing := [kind for kind in ("images", "labels") if (split, kind) not in files]:
            raise InputError(f"{folder} lacks the IDX file {split}-{missing[0]}")
        pixels, labels = _array(files[split, "images"], 3), _array(files[split, "labels"], 1)
        if len(pixels) != len(labels):
            raise InputError(f"{folder} has {len(pixels)} {split} images for {len(labels)} labels")
        splits.append(Labelled(pixels.unsqueeze(1), labels.long()))
    train, test = splits
    if train.inputs.shape[1:] != test.inputs.shape[1:]:
        raise InputError(f"the train and t10k images in {folder} differ in size")
    labels_md5 = hashlib.md5(train.targets.byte().numpy().data, usedforsecurity=False)
    if labels_md5.hexdigest() == FASHION_LABELS_MD5:
        return Pictures("Fashion-MNIST", FASHION, train, test)
    count = 1 + max(int(split.targets.max()) for split in splits)
    return Pictures(folder.resolve().name, tuple(map(str, range(count))), train, test)


def _files(folder: Path) -> dict[tuple[str, str], Path]:
    matches = {path: FILE.match(path.name) for path in sorted(folder.iterdir()) if path.is_file()}
    return {
        (match[1].lower().replace("test", "t10k"), match[2].lower()): path
        for path, match in matches.items()
        if match
    }


def _array(path: Path, axes: int) -> Tensor:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            magic, *shape = struct.unpack(f">{1 + axes}I", file.read(4 + 4 * axes))
            if magic != UNSIGNED_BYTES + axes or not all(shape):
                raise InputError(f"{path} is no IDX file of bytes with {axes} axes")
            require_room(path, shape)
            content = bytearray(file.read(math.prod(shape) + 1))
    except (struct.error, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut short or damaged: {error}") from error
    if len(content) != math.prod(shape):
        raise InputError(f"{path} is cut short or damaged: its length does not match its header")
    return torch.frombuffer(content, dtype=torch.uint8).view(shape)
