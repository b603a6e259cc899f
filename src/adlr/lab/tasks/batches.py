"""A batch is a tensor, or tuples and dictionaries of them, with an example in each row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate


@dataclass
class Batches:
    """Batches that can be gone through more than once."""

    begin: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.begin()


def each(function: Callable[[Any], Any], batch: Any) -> Any:
    """Applies the function to every tensor, and to all else that can move to a device."""
    if isinstance(batch, Mapping):
        return {name: each(function, part) for name, part in batch.items()}
    if hasattr(batch, "to"):
        return function(batch)
    if isinstance(batch, tuple | list):
        return getattr(type(batch), "_make", type(batch))([each(function, part) for part in batch])
    return batch


def leaves(batch: Any) -> list[Any]:
    parts = batch.values() if isinstance(batch, Mapping) else batch
    nested = isinstance(batch, Mapping | tuple | list)
    return [leaf for part in parts for leaf in leaves(part)] if nested else [batch]


def tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]


def stack(rows: Sequence[Any]) -> Any:
    """As torch's own collation, which would transpose lists of tokens and make floats double."""
    match rows[0]:
        case Mapping():
            return {name: stack([row[name] for row in rows]) for name in rows[0]}
        case float() | list([int() | float(), *_]):
            return torch.tensor(rows)
        case tuple() | list():
            return tuple(stack(column) for column in zip(*rows, strict=True))
    return default_collate(list(rows))


def inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    """The inputs as a dictionary or a list of arguments. The targets may be None."""
    if isinstance(batch, Mapping):
        named = dict(batch)
        return named, named.pop("labels", named.pop("label", None))
    if not isinstance(batch, tuple | list) or len(batch) == 1:
        return list(batch) if isinstance(batch, tuple | list) else [batch], None
    *inputs, targets = batch
    return inputs[0] if len(inputs) == 1 and isinstance(inputs[0], Mapping) else inputs, targets
