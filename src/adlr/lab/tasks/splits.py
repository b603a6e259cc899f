"""Data in three forms. Its order follows from the seed alone, so a run can go on at any step."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import batched, chain, count, islice
from typing import Any, Self

import cloudpickle
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from adlr.lab import randomness
from adlr.lab.errors import InputError
from adlr.lab.tasks import augmentation
from adlr.lab.tasks.batches import Batches, each, leaves, stack, tensors

type Split = Columns | Rows | Stream
MOST_COLUMNS = 3  # a longer tuple or list holds rows


def split_of(name: str, data: Any, collate: Callable[[list[Any]], Any] | None, size: int) -> Split:
    short = isinstance(data, tuple | list) and len(data) <= MOST_COLUMNS
    if short or isinstance(data, Tensor | Mapping):
        lengths = [len(column) for column in tensors(data)]
        if len(lengths) != len(leaves(data)):
            raise InputError(f"{name} must be tensors, such as (inputs, targets), or a dataset")
        if len(set(lengths)) != 1 or not lengths[0]:
            raise InputError(f"the tensors of {name} have {lengths} rows")
        return Columns(data)
    if isinstance(data, IterableDataset):
        data = DataLoader(data, size, collate_fn=collate or stack)
    if isinstance(data, DataLoader):
        streams = isinstance(data.dataset, IterableDataset) or data.batch_sampler is None
        return Stream(data) if streams else Rows.of_loader(data)
    if isinstance(data, str) or not (hasattr(data, "__getitem__") and len(data)):
        raise InputError(f"{name} must be tensors, or a dataset or a DataLoader with some rows")
    return Rows(data, collate or stack, range(len(data)))


def _cut(rows: int, fraction: float) -> tuple[Tensor, Tensor]:
    """The rest, and a random part that is the same for every seed and optimizer."""
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    held = max(1, round(fraction * rows))
    if held == rows:
        raise InputError("train has too few rows to cut a validation split from")
    return order[held:], order[:held]


@dataclass(frozen=True, eq=False)
class Columns:
    """Tensors that stay whole on the device, so that a batch costs one gather for each."""

    data: Any
    augment: bool = False

    def __len__(self) -> int:
        return len(tensors(self.data)[0])

    def __reduce__(self) -> tuple[Any, ...]:  # a view would bring along all that it was cut from
        return Columns, (each(Tensor.clone, self.data), self.augment)

    def hold_out(self, fraction: float) -> tuple[Self, Self]:
        rest, held = _cut(len(self), fraction)
        return replace(self, data=self.take(rest)), replace(self, data=self.take(held))

    def in_order(self, size: int) -> Iterator[Any]:
        return map(self.take, torch.arange(len(self), device=self._device).split(size))

    def for_training(self, size: int, seed: int, start: int) -> Iterator[Any]:
        for rows, moves in islice(self._plan(min(size, len(self)), seed), start, None):
            batch = self.take(rows)
            yield (augmentation.apply(batch[0], *moves), batch[1]) if moves else batch

    def _plan(self, size: int, seed: int) -> Iterator[tuple[Tensor, Any]]:
        """Reshuffles at every epoch, and drops a ragged tail."""
        random, shape = torch.Generator().manual_seed(seed), tensors(self.data)[0].shape[2:]
        while True:
            order = torch.randperm(len(self), generator=random).to(self._device)
            for rows in order.unfold(0, size, size):
                yield rows, self.augment and augmentation.draw(size, shape[0], shape[1], random)

    @property
    def _device(self) -> torch.device:
        return tensors(self.data)[0].device

    def take(self, rows: Tensor) -> Any:
        return each(lambda column: column.index_select(0, rows), self.data)


@dataclass(frozen=True, eq=False)
class Rows:
    """A dataset that is read by index, a batch at a time."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    indices: Sequence[int]
    sampler: Iterable[Any] | None = None  # a loader's
    samples_batches: bool = False
    workers: int = 0
    held_out: frozenset[int] = frozenset()
    _loaders: dict[int, Iterable[Any]] = field(default_factory=dict, init=False)  # and workers

    @classmethod
    def of_loader(cls, loader: Any) -> Self:
        sampler = loader.sampler if loader.batch_size else loader.batch_sampler
        drawn = sampler if loader.batch_size else chain.from_iterable(sampler)
        indices = sorted(set(map(int, drawn)))
        how = sampler, not loader.batch_size, loader.num_workers
        return cls(loader.dataset, loader.collate_fn, indices, *how)

    def __len__(self) -> int:
        return len(self.indices)

    def hold_out(self, fraction: float) -> tuple[Self, Self]:
        rest, held = ([self.indices[i] for i in rows] for rows in _cut(len(self), fraction))
        return replace(self, indices=rest, held_out=frozenset(held)), replace(self, indices=held)

    def in_order(self, size: int) -> Iterator[Any]:
        if size not in self._loaders:
            plan: Iterable[Sequence[int]] = batched(self.indices, size, strict=False)
            if self.samples_batches:  # its rows may fit together only as it groups them
                own = set(self.indices)
                plan = ([i for i in map(int, rows) if i in own] for rows in self._epoch(0, 0))
            self._loaders[size] = self._load(list(enumerate(filter(None, plan))), seed=0)
        yield from self._loaders[size]

    def for_training(self, size: int, seed: int, start: int) -> Iterator[Any]:
        order = chain.from_iterable(self._epoch(seed, epoch) for epoch in count())
        plan: Iterable[Sequence[int]]
        if self.samples_batches:
            plan = filter(None, map(list, map(self._kept, order)))
        else:
            plan = batched(self._kept(order), min(size, len(self)), strict=True)
        yield from self._load(islice(enumerate(plan), start, None), seed)

    def take(self, rows: Sequence[int]) -> Any:
        many = getattr(self.dataset, "__getitems__", None)
        return self.collate(many(list(rows)) if many else [self.dataset[row] for row in rows])

    def _kept(self, rows: Iterable[Any]) -> Iterator[int]:
        return (row for row in map(int, rows) if row not in self.held_out)

    def _epoch(self, seed: int, epoch: int) -> list[Any]:
        with randomness.apart(seed, epoch):
            if generator := getattr(self.sampler, "generator", None):  # it would ignore the seed
                generator.set_state(torch.get_rng_state())
            if self.sampler is not None:
                return list(self.sampler)
            return [self.indices[index] for index in torch.randperm(len(self)).tolist()]

    def _load(self, plan: Iterable[tuple[int, Sequence[int]]], seed: int) -> Iterable[Any]:
        if not self.workers:
            return Batches(lambda: (self.take(rows) for _, rows in plan))
        batches: Any = _SeededBatches(cloudpickle.dumps(replace(self)), seed)
        options: Any = {"num_workers": self.workers, "generator": torch.Generator()}
        return DataLoader(batches, None, sampler=plan, persistent_workers=True, **options)


@dataclass
class _SeededBatches:
    """For a loader's processes, in which a batch must not depend on those before it."""

    rows: Any  # as bytes at first, since those processes cannot import a user's classes
    seed: int

    def __getitem__(self, numbered: tuple[int, Sequence[int]]) -> Any:
        if isinstance(self.rows, bytes):
            self.rows = pickle.loads(self.rows)
        randomness.seed(self.seed, numbered[0], 0)
        return self.rows.take(numbered[1])


class Stream:
    """A loader that can only be read from its start. A resumed run reads up to where it was."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = copy(loader)
        self.loader.num_workers = 0  # their random streams could not be replayed

    def hold_out(self, fraction: float) -> tuple[Self, Self]:
        raise InputError("no part can be cut from a stream: give the Task a validation split")

    def in_order(self, size: int) -> Iterator[Any]:
        return iter(self.loader)

    def for_training(self, size: int, seed: int, start: int) -> Iterator[Any]:
        return islice(self._endless(seed), start, None)

    def _endless(self, seed: int) -> Iterator[Any]:
        batches: Iterator[Any] = iter([])
        for step in count():
            with randomness.apart(seed, step):
                if (batch := next(batches, None)) is None:
                    batch = next(batches := iter(self.loader), None)
            if batch is None:
                raise InputError("train gives no batches when it is read again")
            yield batch
