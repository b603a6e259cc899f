"""CIFAR-10 (Krizhevsky, Nair and Hinton) in its two official formats, unpacked or not."""

import gzip
import hashlib
import pickle
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import pooch
import torch

from adlr.lab.errors import InputError
from adlr.lab.tasks.data.pictures import Labelled, Pictures

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
ARCHIVE_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
BATCH_MD5 = {
    "data_batch_1.bin": "5dd7e06a14cb22eb9f671a540d1b7c25",
    "data_batch_2.bin": "5ea93a67294ea407fff1d09f752e9692",
    "data_batch_3.bin": "942cd6a4bcdd0dd3c604fbe906cb4421",
    "data_batch_4.bin": "ae636b3ba5c66a11e91e8cb52e771fcb",
    "data_batch_5.bin": "53f37980c15c3d472c316c40844f3f0d",
    "test_batch.bin": "803d5f7f4d78ea53de84dbe85f74fb6d",
    "data_batch_1": "c99cafc152244af753f735de768cd75f",
    "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
    "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
    "data_batch_4": "634d18415352ddfa80567beed471001a",
    "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
    "test_batch": "40351d587109b95175f43aff81a1287e",
}
READ_LIMIT = 32 * 2**20  # above every official batch, so a wrong huge file is refused quickly


def download() -> Path:
    """The binary archive in the user's cache, fetched if it is not there yet."""
    try:
        return Path(
            pooch.retrieve(
                URL,
                known_hash=f"md5:{ARCHIVE_MD5}",
                fname=PurePosixPath(URL).name,
                path=pooch.os_cache("adlr"),
                progressbar=True,
            )
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"could not download {URL}: {error}\nFetch it yourself and pass its path to --data."
        ) from error


def recognises(path: Path) -> bool:
    archive = path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))
    return (archive or tarfile.is_tarfile(path)) if path.is_file() else bool(_batch_files(path))


def read(path: Path) -> Pictures:
    """Reads an archive, a folder of batches, or the folder that holds that one."""
    files = _folder_files(path) if path.is_dir() else _archive_files(path)
    found = {name.removesuffix(".bin"): _decode(path, name, data) for name, data in files}
    if missing := [name for name in BATCHES if name not in found]:
        raise InputError(f"{path} is not a whole CIFAR-10: it lacks {', '.join(missing)}")
    *train, test = (found[name] for name in BATCHES)
    return Pictures("CIFAR-10", CLASSES, Labelled(*map(torch.cat, zip(*train, strict=True))), test)


def _batch_files(folder: Path) -> list[Path]:
    files = (*folder.glob("*"), *folder.glob("cifar-10-batches-*/*"))
    return [file for file in files if file.name in BATCH_MD5]


def _folder_files(folder: Path) -> Iterator[tuple[str, bytes]]:
    for file in _batch_files(folder):
        with file.open("rb") as stream:
            yield file.name, stream.read(READ_LIMIT)


def _archive_files(path: Path) -> Iterator[tuple[str, bytes]]:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in BATCH_MD5 and (stream := archive.extractfile(member)):
                    yield name, stream.read(READ_LIMIT)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut short, or is not a CIFAR-10 archive") from error


def _decode(source: Path, name: str, data: bytes) -> Labelled:
    if hashlib.md5(data, usedforsecurity=False).hexdigest() != BATCH_MD5[name]:
        raise InputError(
            f"{name} in {source} is cut short or altered: it fails its official checksum"
        )
    if name.endswith(".bin"):
        records = np.frombuffer(data, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        pixels, labels = records[:, 1:], records[:, 0]
    else:
        batch = pickle.loads(data, encoding="latin1")  # only the official bytes get this far
        pixels, labels = batch["data"], batch["labels"]
    return Labelled(torch.tensor(pixels).reshape(-1, 3, 32, 32), torch.tensor(labels).long())
