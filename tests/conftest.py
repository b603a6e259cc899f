import gc

import pytest
import torch
from harness import CLASS_KINDS, DRIFT_KINDS, KINDS, sampling
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collectstart():
    gc.disable()  # imports make little garbage, and looking for it takes seconds


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the frameworks have imported
    gc.enable()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture
def torchs_iteration(monkeypatch):
    """Muon's own five iterations in place of our four, so that all the rest can be compared."""
    monkeypatch.setattr("adlr.directions.orthogonal.QUINTICS", ((3.4445, -4.775, 2.0315),) * 5)


@pytest.fixture
def sampled():
    with sampling():
        yield


@pytest.fixture
def compute(monkeypatch):
    """Takes a GPU's paths on the CPU: sums that are read a step "late", or a "recorded" step."""

    def choose(how):
        monkeypatch.setattr("adlr.tensors.hardware.can_read", lambda device: how == "at once")
        monkeypatch.setattr("adlr.tensors.hardware.is_recorded", lambda device: how == "recorded")

    return choose


@pytest.fixture(params=["at once", "late", "recorded"])
def arithmetic(request, compute):
    compute(request.param)


@pytest.fixture(params=KINDS)
def kind(request):
    """Each class with each of its rules, and `Adaptive`."""
    return request.param


@pytest.fixture(params=DRIFT_KINDS)
def drift_kind(request):
    return request.param


@pytest.fixture(params=CLASS_KINDS)
def class_kind(request):
    return request.param


@pytest.fixture(params=[kind for kind in DRIFT_KINDS if kind in CLASS_KINDS])
def drift_class_kind(request):
    return request.param
