import hashlib
import multiprocessing
import pickle

import numpy as np
import pytest

from adlr.lab.report import figures
from adlr.lab.tasks.data import cifar10


@pytest.fixture
def cifar(tmp_path, monkeypatch):
    """A made-up CIFAR-10 of 20 pictures a batch in both formats, whose checksums are official."""
    random, checksums, batches = np.random.default_rng(0), {}, []
    root = tmp_path / "my data é"
    for name in cifar10.BATCHES:
        pixels, labels = random.integers(256, size=(20, 3072), dtype=np.uint8), np.arange(20) % 10
        batches.append((pixels, labels))
        records = b"".join(bytes([y]) + x.tobytes() for x, y in zip(pixels, labels, strict=True))
        files = {
            root / "bin" / "cifar-10-batches-bin" / f"{name}.bin": records,
            root / "py" / "cifar-10-batches-py" / name: pickle.dumps(
                {"data": pixels, "labels": labels.tolist()}, protocol=2
            ),
        }
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            checksums[path.name] = hashlib.md5(content).hexdigest()
    assert checksums.keys() == cifar10.BATCH_MD5.keys()
    monkeypatch.setattr(cifar10, "BATCH_MD5", checksums)
    return root, batches


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_drawing(request, monkeypatch):
    """Drawing takes most of a small study's time, so only tests that ask for `drawn` do it."""
    if "drawn" not in request.fixturenames:
        monkeypatch.setattr(figures, "charts", lambda _: {})


@pytest.fixture
def drawn():
    pass


@pytest.fixture(autouse=True)
def _with_workers_that_start_at_once(monkeypatch):
    """They fork from a server that has loaded torch. `test_cluster.py` has them spawned."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    monkeypatch.setattr("adlr.lab.study.workers.get_context", lambda _: context)
