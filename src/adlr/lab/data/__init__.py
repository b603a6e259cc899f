"""Data sets, by name or by path."""

from pathlib import Path

from adlr.lab.data import cifar10
from adlr.lab.data.pictures import Pictures
from adlr.lab.errors import InputError


def load(source: str) -> Pictures:
    if source == "digits":
        from adlr.lab.data import digits  # scikit-learn is slow to import

        return digits.read()
    path = cifar10.download() if source == "cifar10" else Path(source).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist: --data takes digits, cifar10 or a path")
    return cifar10.read(path)
