"""Names data by its content, so that results follow it wherever its files lie."""

import hashlib
from collections.abc import Iterable, Iterator
from heapq import nsmallest
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from adlr.lab import randomness
from adlr.lab.tasks.batches import each, inputs_and_targets, tensors
from adlr.lab.tasks.splits import Columns, Rows, Split

SAMPLED_ROWS, SAMPLED_BYTES = 2_000, 2**26  # what is read of a dataset, which may be endless


def sample(split: Split) -> list[Any]:
    """Batches that stand for the split: all of it, if it lies in tensors."""
    if isinstance(split, Columns):
        return [split.data]
    found, size = [], 0
    with randomness.apart(0):
        batches = split.in_order(1)
        if isinstance(split, Rows):  # scattered by a hash, so that two splits of one set agree
            rows = nsmallest(SAMPLED_ROWS, split.indices, lambda row: row * 2_654_435_761 % 2**32)
            batches = (split.take([i]) for i in rows)
        for batch in islice(batches, SAMPLED_ROWS):
            found.append(each(lambda part: part.to("cpu"), batch))
            if (size := size + sum(part.nbytes for part in tensors(batch))) > SAMPLED_BYTES:
                break
    return found


def fingerprint(parts: Iterable[Tensor], context: Iterable[str]) -> str:
    digest = hashlib.sha256(repr(list(context)).encode())
    for tensor in parts:
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(_as_bytes(tensor, 1).data)
    return digest.hexdigest()[:16]


def overlap(train: list[Any], test: list[Any]) -> float:
    """The share of these test examples whose inputs are also among these training examples."""
    known = set(_row_hashes(train))
    found = [row in known for row in _row_hashes(test)]
    return sum(found) / max(1, len(found))


def _row_hashes(batches: list[Any]) -> Iterator[int]:
    for batch in batches:
        columns = [_as_bytes(part, len(part)) for part in tensors(inputs_and_targets(batch)[0])]
        for row in zip(*columns, strict=False):
            yield hash(b"".join(part.tobytes() for part in row))


def _as_bytes(tensor: Tensor, rows: int) -> Any:
    flat = tensor.detach().cpu().to_dense().flatten().contiguous()
    flat = flat.as_strided(flat.shape, [1]).view(torch.uint8)  # a lone element may have any stride
    return flat.view(rows, len(flat) // max(1, rows)).numpy()
