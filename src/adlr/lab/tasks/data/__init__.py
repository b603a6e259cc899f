"""Data sets, by name or by path. A new format is a file and an entry in `FORMATS`."""

from pathlib import Path

from adlr.lab.errors import InputError
from adlr.lab.settings import NAMED_DATA
from adlr.lab.tasks.data import cifar10, folder, idx
from adlr.lab.tasks.data.pictures import Pictures
lazy from adlr.lab.tasks.data import digits  # scikit-learn is slow to import

FORMATS = ((idx.recognises, idx.read), (cifar10.recognises, cifar10.read))


def load(source: str, size: int | None = None) -> Pictures:
    if source in NAMED_DATA:
        _require_no_size(source, size)
        if source == "cifar10":
            return cifar10.read(cifar10.download())
        return digits.read()
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist: --data takes digits, cifar10 or a path")
    for recognises, read in FORMATS:
        if recognises(path):
            _require_no_size(source, size)
            return read(path)
    if not path.is_dir():
        raise InputError(f"{path} is no folder or CIFAR-10 archive: for other data, write a --task")
    return folder.read(path, size)


def _require_no_size(source: str, size: int | None) -> None:
    if size:
        raise InputError(f"--size is for folders of pictures, and {source} has a size of its own")
