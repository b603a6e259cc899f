"""Every form of data gives each row its turn, and the same batches after a resume."""

import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from adlr.lab.errors import InputError
from adlr.lab.task import Task
from adlr.lab.tasks import identity
from adlr.lab.tasks.batches import tensors
from adlr.lab.tasks.job import Job
from adlr.lab.tasks.splits import split_of


def pairs(count):
    return torch.arange(count), -torch.arange(count)


FORMS = {
    "tensors": pairs,
    "named tensors": lambda n: dict(zip("xy", pairs(n), strict=True)),
    "tuples": lambda n: [(i, -i) for i in range(n)],
    "dictionaries": lambda n: [{"x": [i, 0], "y": -float(i)} for i in range(n)],
    "dataset": lambda n: TensorDataset(*pairs(n)),
    "loader": lambda n: DataLoader(TensorDataset(*pairs(n)), 5, shuffle=True, drop_last=True),
    "subset": lambda n: DataLoader(
        TensorDataset(*pairs(99)), sampler=SubsetRandomSampler(range(n))
    ),
    "own generator": lambda n: DataLoader(
        TensorDataset(*pairs(n)), shuffle=True, generator=torch.Generator()
    ),
    "batch sampler": lambda n: DataLoader(
        TensorDataset(*pairs(n)), batch_sampler=torch.arange(n).split(4)
    ),
}


def rows_of(batches):
    found = []
    for x, y in map(tensors, batches):
        assert x.reshape(len(x), -1)[:, 0].equal(-y.long())
        found += (-y.long()).tolist()
    return found


@pytest.mark.parametrize("form", FORMS)
@given(st.integers(8, 40), st.floats(0.01, 0.5))
def test_an_epoch_shows_each_row_once_and_no_row_of_validation(form, count, fraction):
    train, validation = split_of("train", FORMS[form](count), None, 1).hold_out(fraction)
    held = rows_of(validation.in_order(3))
    epoch = rows_of(islice(train.for_training(1, 0, 0), count))[: count - len(held)]
    assert sorted(epoch + held) == list(range(count))
    assert abs(len(held) - fraction * count) < 1


class Noisy(IterableDataset):
    def __iter__(self):
        return ((i, -i) for i in random.sample(range(12), 12))


@pytest.mark.parametrize("form", sorted({*FORMS, "stream"} - {"batch sampler"}))
def test_the_order_follows_from_the_seed_alone(form):
    def order(seed, start):
        split = split_of("train", Noisy() if form == "stream" else FORMS[form](12), None, 4)
        random.random(), torch.rand(1)
        return rows_of(islice(split.for_training(4, seed, start), 6 - start))

    assert order(1, 0)[16:] == order(1, 4) != order(2, 4)
    assert order(1, 0)[:12] != order(1, 0)[12:]


def test_scoring_keeps_the_groups_of_a_batch_sampler():
    rows = [torch.zeros(1 + index % 2) for index in range(8)]
    split = split_of("test", DataLoader(rows, batch_sampler=[[0, 2, 4, 6], [1, 3, 5, 7]]), None, 3)
    assert [batch.shape for batch in split.in_order(3)] == [(4, 1), (4, 2)]


def test_an_overlap_shows_in_a_sample_of_a_large_dataset():
    whole = split_of("train", TensorDataset(*pairs(20_000)), None, 1)
    found = identity.overlap(identity.sample(whole.hold_out(0.1)[0]), identity.sample(whole))
    assert found == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_fingerprint_is_of_the_values_and_not_of_their_layout(rows):
    column = torch.arange(2 * rows).view(rows, 2)[:, 1]
    same = torch.tensor(column.tolist(), dtype=column.dtype)
    assert identity.fingerprint([column], []) == identity.fingerprint([same], [])


def test_a_stream_has_no_part_to_hold_out():
    with pytest.raises(InputError, match="give the Task a validation split"):
        split_of("train", Noisy(), None, 4).hold_out(0.1)


def test_a_mapped_file_travels_by_its_name(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(10**6).reshape(-1, 10))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")[500::2, 3:]
    job = Job.of(Task(None, None, None), {"train": split_of("train", mapped, None, 2)})
    sent = pickle.dumps(job)
    assert len(sent) < 2_000
    np.testing.assert_array_equal(pickle.loads(sent).open()[1]["train"].dataset, mapped)
