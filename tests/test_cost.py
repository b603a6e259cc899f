"""Host reads and memory, counted and not timed."""

import pytest
import torch
from harness import KINDS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero"}


class CountReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in READS
        return function(*args, **kwargs or {})


class LargestResult(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        made = [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        self.size = max(self.size, sum(made))
        return result


def stepped(kind, count, shape, steps=2):
    weights = [torch.randn(shape) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.randn(shape)
    optimizer = KINDS[kind](weights)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def reads_in_a_step(optimizer):
    with CountReads() as reads:
        optimizer.step()
    return reads.count


def state_size(optimizer):
    values = tree_leaves(optimizer.state_dict()["state"])
    return sum(torch.as_tensor(value).numel() for value in values)


def test_host_reads_do_not_grow_with_the_tensors(class_kind):
    few, many = (reads_in_a_step(stepped(class_kind, count, (2, 3))) for count in (10, 1_000))
    assert few == many <= 5


def test_the_path_for_cuda_reads_nothing(class_kind, monkeypatch):
    monkeypatch.setattr("adlr.tensors.hardware.can_read", lambda device: False)
    assert reads_in_a_step(stepped(class_kind, 10, (2, 3))) == 0


def test_the_state_does_not_grow(kind):
    assert state_size(stepped(kind, 3, (4, 5), 1)) == state_size(stepped(kind, 3, (4, 5), 500))


@pytest.mark.parametrize(("kind", "base"), [("sgd", 1), ("adamw", 2), ("muon", 1)])
def test_drift_keeps_under_a_tenth_of_a_large_model(kind, base):
    assert state_size(stepped(kind, 20, (256, 256), 1)) < (base + 0.1) * 20 * 256 * 256


def test_no_temporary_is_as_large_as_the_model(kind):
    optimizer = stepped(kind, 100, (64, 512))
    with LargestResult() as largest:
        optimizer.step()
    assert largest.size < 0.25 * 100 * 64 * 512
