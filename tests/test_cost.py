"""Host reads and memory, counted and not timed."""

import math
from unittest import mock

import pytest
import torch
from harness import KINDS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from adlr.rules.drift.sample import new_past
from adlr.rules.drift.survey import examine

BLOCK = [(768, 2_304), (768, 768), (768, 3_072), (3_072, 768), (2_304,), (3_072,), *[(768,)] * 6]
GPT2 = [(50_257, 768), (1_024, 768), *BLOCK * 12, (768,), (768,)]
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
        made = [] if function.is_view else [tensor.numel() for tensor in tensors_in(result)]
        self.size = max(self.size, sum(made))
        return result


class Launches(TorchDispatchMode):
    """Counts operations that would be kernels on CUDA, where `foreach` takes only alike tensors."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, given = function.__name__, tensors_in((args, kwargs))
        if not any(tensor.is_meta for tensor in given) or function.is_view or "empty" in name:
            return function(*args, **kwargs or {})
        alike = len({t.dtype for t in given}) == 1 and all(t.is_contiguous() for t in given)
        if name.startswith("_foreach"):
            self.count += len(args[0]) if not alike else 3 if "norm" in name else 1
        else:
            self.count += -(-len(given) // 64) if name.startswith("cat") else 1
        if name.startswith("copy_") and not args[0].is_meta:
            return args[0].fill_(1)
        if name.startswith(("_fused", "_foreach_add_", "split_with")):
            return None
        return function(*args, **kwargs or {})

    def __enter__(self):
        self.reads = mock.patch.object(torch.Tensor, "tolist", ones_for_meta)
        self.reads.start()
        return super().__enter__()

    def __exit__(self, *error):
        self.reads.stop()
        return super().__exit__(*error)


def ones_for_meta(tensor, tolist=torch.Tensor.tolist):
    return tolist(torch.ones(tensor.shape) if tensor.is_meta else tensor)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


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


@pytest.mark.parametrize(("how", "reads"), [("late", 1), ("recorded", 0)])
def test_a_gpus_step_reads_only_the_sums_of_the_step_before(class_kind, how, reads, compute):
    optimizer = stepped(class_kind, 10, (2, 3))
    compute(how)
    optimizer.step()
    assert reads_in_a_step(optimizer) == reads
    optimizer.state_dict()  # takes in those of the last step
    assert reads_in_a_step(optimizer) == 0


def test_kernel_launches_for_gpt2(compute):
    """On the meta device, with numbers of 1 for each sum that the host reads."""
    compute("late")
    weights = [torch.empty(shape, device="meta") for shape in GPT2]
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    optimizer, counts = KINDS["adamw"](weights), []
    for _ in range(30):
        with Launches() as launches:
            optimizer.step()
        counts.append(launches.count)
    plain, measuring = sorted(counts[-2:])
    assert 5 < plain <= 15 < measuring <= 60


def test_the_state_does_not_grow(kind):
    assert state_size(stepped(kind, 3, (4, 5), 1)) == state_size(stepped(kind, 3, (4, 5), 500))


@pytest.mark.parametrize(("kind", "base"), [("sgd", 1), ("adamw", 2), ("muon", 1)])
def test_drift_keeps_under_a_tenth_of_a_large_model(kind, base):
    assert state_size(stepped(kind, 20, (256, 256), 1)) < (base + 0.1) * 20 * 256 * 256


def test_the_sample_stops_growing_with_the_model():
    def size(layers):
        shapes = GPT2 + BLOCK * layers
        weights = sum(math.prod(shape) for shape in shapes)
        return sum(new_past(torch.empty(s, device="meta"), weights).numel() for s in shapes)

    assert size(0) < 0.01 * 124e6
    assert size(120) < 1.7 * size(0)  # at eight times the weights; small tensors add the rest


def test_no_temporary_is_as_large_as_the_model(kind):
    optimizer = stepped(kind, 100, (64, 512))
    with LargestResult() as largest:
        optimizer.step()
    assert largest.size < 0.25 * 100 * 64 * 512


def test_a_flattened_model_is_examined_on_a_part_of_it():
    vector = torch.randn(2**23)
    with LargestResult() as largest:
        (facts,) = examine({vector: None})
    assert largest.size <= 2**20
    assert facts.size == pytest.approx(0.53, rel=0.01)
