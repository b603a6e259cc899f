import gzip
import hashlib
import pickle
import shutil
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adlr.lab.errors import InputError
from adlr.lab.tasks import augmentation, data
from adlr.lab.tasks.data import cifar10
from adlr.lab.tasks.models.classifier import mean_picture


def archive(root, form):
    return Path(shutil.make_archive(root / form, "gztar", root / form))


def test_digits():
    digits = data.load("digits")
    assert digits.train.inputs.shape == (1_437, 1, 8, 8)
    assert digits.train.inputs.dtype == torch.uint8
    assert (digits.test.inputs.max(), len(digits.test.targets)) == (255, 360)
    torch.testing.assert_close(
        mean_picture(digits.train.inputs)[0], digits.train.inputs.float().mean(0)
    )


@pytest.mark.parametrize("form", ["bin", "py"])
@pytest.mark.parametrize("given", ["batches", "parent", "archive"])
def test_every_official_form_gives_the_same_pictures(cifar, form, given):
    root, batches = cifar
    (root / form / f"cifar-10-batches-{form}" / "._test_batch.bin").write_text("from macOS")
    paths = {"batches": root / form / f"cifar-10-batches-{form}", "parent": root / form}
    pictures = data.load(str(paths.get(given) or archive(root, form)))
    assert pictures.train.inputs.shape == (100, 3, 32, 32)
    assert pictures.train.inputs[21, 2, 5, 7] == batches[1][0][1, 2 * 1024 + 5 * 32 + 7]
    np.testing.assert_array_equal(pictures.test.inputs.flatten(1), batches[5][0])
    np.testing.assert_array_equal(pictures.test.targets, batches[5][1])
    assert pictures.train.inputs.equal(data.load(str(root / "bin")).train.inputs)


def test_a_missing_batch_is_named(cifar):
    next(cifar[0].rglob("data_batch_3.bin")).unlink()
    with pytest.raises(InputError, match=r"lacks data_batch_3$"):
        data.load(str(cifar[0] / "bin"))


def test_a_cut_batch_is_named(cifar):
    path = next(cifar[0].rglob("test_batch.bin"))
    path.write_bytes(path.read_bytes()[:-3073])
    with pytest.raises(InputError, match=r"test_batch\.bin .* cut short"):
        data.load(str(cifar[0] / "bin"))


@pytest.mark.parametrize("keep", [0, 10, 5_000, -5_000])
def test_a_cut_archive_is_refused(cifar, keep):
    path = archive(cifar[0], "bin")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match="cut short"):
        data.load(str(path))


def test_a_table_is_not_taken_for_an_archive():
    Path("table.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match="no folder or CIFAR-10 archive: for other data, write a"):
        data.load("table.csv")


def test_a_foreign_pickle_is_never_run(cifar, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    next(cifar[0].rglob("data_batch_1")).write_bytes(pickle.dumps(Touches()))
    with pytest.raises(InputError, match="official checksum"):
        data.load(str(cifar[0] / "py"))
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def served(cifar, tmp_path, monkeypatch):
    """The archive on a local server, which stands in for the official one."""
    path = archive(cifar[0], "bin")
    handler = partial(SimpleHTTPRequestHandler, directory=path.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(cifar10, "URL", f"http://127.0.0.1:{server.server_port}/{path.name}")
        monkeypatch.setattr(cifar10, "ARCHIVE_MD5", hashlib.md5(path.read_bytes()).hexdigest())
        monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield path
        server.shutdown()


def test_the_download_happens_once(served):
    first = data.load("cifar10")
    served.unlink()
    assert data.load("cifar10").test.inputs.equal(first.test.inputs)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("<html>")])
def test_a_bad_download_is_not_kept(served, damage, tmp_path):
    damage(served)
    with pytest.raises(InputError, match="could not download"):
        data.load("cifar10")
    assert not list((tmp_path / "cache").iterdir())


def idx_folder(folder, separator="-", suffix=".gz"):
    pixels = np.arange(6 * 4 * 5, dtype=np.uint8).reshape(6, 4, 5)
    for split in ("train", "t10k"):
        for kind, array in (("images", pixels), ("labels", np.arange(6, dtype=np.uint8) % 3)):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            pack = gzip.compress if suffix else bytes
            name = f"{split}-{kind}{separator}idx{array.ndim}-ubyte{suffix}"
            (folder / name).write_bytes(pack(header + array.tobytes()))
    return pixels


@pytest.mark.parametrize(("separator", "suffix"), [("-", ".gz"), ("-", ""), (".", "")])
def test_idx_files(tmp_path, separator, suffix):
    pixels = idx_folder(tmp_path, separator, suffix)
    pictures = data.load(str(tmp_path))
    np.testing.assert_array_equal(pictures.train.inputs[:, 0], pixels)
    assert (pictures.classes, pictures.test.targets.tolist()) == (tuple("012"), [0, 1, 2] * 2)


@pytest.mark.parametrize("suffix", [".gz", ""])
@pytest.mark.parametrize("keep", [0, 9, -9])
def test_a_cut_idx_file_is_named(tmp_path, suffix, keep):
    idx_folder(tmp_path, suffix=suffix)
    path = tmp_path / f"t10k-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"t10k-images.* cut short"):
        data.load(str(tmp_path))


def test_a_huge_idx_file_is_refused_by_its_header(tmp_path):
    idx_folder(tmp_path, suffix="")
    (tmp_path / "train-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 10**9, 28, 28))
    with pytest.raises(InputError, match="the limit is 4 GiB"):
        data.load(str(tmp_path))


@given(st.integers(1, 31), st.integers(1, 31), st.integers(0, 99))
def test_augmentation_gives_shifted_or_mirrored_copies(height, width, seed):
    random = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (5, 3, height, width), generator=random, dtype=torch.uint8)
    moved = augmentation.apply(pixels, *augmentation.draw(5, height, width, random))
    for before, after in zip(pixels, moved, strict=True):
        padded = np.pad(before, [(0, 0), (1, 1), (1, 1)], "edge")
        crops = [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]
        assert any(np.array_equal(after, x) for crop in crops for x in (crop, crop[..., ::-1]))
