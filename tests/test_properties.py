"""Seeded random shapes, layouts, dtypes, groups, missing gradients and save points."""

from unittest import mock

import pytest
import torch
from harness import KINDS, assert_same_state, flat, sampling, through_file
from hypothesis import given
from hypothesis import strategies as st

import adlr

pytestmark = pytest.mark.filterwarnings("ignore:AdLRMuon found no")

STEPS = 8
LAYOUTS = {
    "plain": torch.clone,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1).clone(),
    "gapped": lambda t: torch.stack([t, t], -1)[..., 0],
}


def tensors(dtypes):
    fields = {
        "shape": st.lists(st.sampled_from([0, 1, 1, 2, 3, 3, 19]), max_size=3),
        "dtype": st.sampled_from(dtypes),
        "layout": st.sampled_from(list(LAYOUTS)),
        "grad_layout": st.sampled_from(list(LAYOUTS)),
        "group": st.integers(0, 2),
        "missing": st.sets(st.integers(0, STEPS - 1), max_size=4),
    }
    return st.lists(st.fixed_dictionaries(fields), min_size=1, max_size=5)


def values(spec, seed):
    return torch.randn(spec["shape"], generator=torch.Generator().manual_seed(seed)).to(
        spec["dtype"]
    )


def build(kind, specs, weights):
    pairs = list(zip(weights, specs, strict=True))
    groups = [
        {"params": [w for w, spec in pairs if spec["group"] == group], "lr": lr}
        for group, lr in enumerate([1e-3, 1e-2, 5e-3])
    ]
    return KINDS[kind](groups, weight_decay=0.01, total_steps=STEPS, average=True)


def run(kind, specs, save_at=None):
    weights = [LAYOUTS[spec["layout"]](values(spec, i)) for i, spec in enumerate(specs)]
    optimizer = build(kind, specs, weights)
    for step in range(STEPS):
        if step == save_at:
            saved, optimizer = through_file(optimizer.state_dict()), build(kind, specs, weights)
            optimizer.load_state_dict(saved)
        for index, (weight, spec) in enumerate(zip(weights, specs, strict=True)):
            grad = LAYOUTS[spec["grad_layout"]](weight + values(spec, 100 * step + index))
            weight.grad = None if step in spec["missing"] else grad
        optimizer.step()
    return flat(weights), optimizer


kinds = st.sampled_from(list(KINDS))
ANY_DTYPE = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@given(kinds, tensors(ANY_DTYPE), st.integers(0, STEPS - 1), st.booleans())
def test_a_resume_is_bit_identical_and_all_stays_finite(kind, specs, save_at, sampled):
    with sampling(sampled):
        (whole, first), (resumed, second) = run(kind, specs), run(kind, specs, save_at)
    assert whole.isfinite().all()
    assert adlr.diagnostics(first)["skipped"] == 0
    assert resumed.equal(whole)
    assert_same_state(first.state_dict(), second.state_dict())


@given(kinds, tensors([torch.float64]), st.booleans())
def test_layouts_do_not_matter(kind, specs, sampled):
    plain = [spec | {"layout": "plain", "grad_layout": "plain"} for spec in specs]
    with sampling(sampled):
        torch.testing.assert_close(run(kind, specs)[0], run(kind, plain)[0])


@given(kinds, tensors([torch.float64]), st.booleans())
def test_a_gpus_arithmetic_equals_the_cpus(kind, specs, recorded):
    expected = run(kind, specs)[0]
    answers = {"can_read": lambda device: False, "is_recorded": lambda device: recorded}
    with mock.patch.multiple("adlr.tensors.hardware", **answers):
        torch.testing.assert_close(run(kind, specs)[0], expected)


def test_a_wrapped_optimizers_float32_counter_resumes_beside_float64_weights():
    spec = {"shape": [3], "dtype": torch.float64, "group": 0, "missing": set()}
    specs = [spec | {"layout": "plain", "grad_layout": "plain"}]
    assert run("wrapped", specs, 1)[0].equal(run("wrapped", specs)[0])
