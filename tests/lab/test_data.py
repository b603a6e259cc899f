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

from adlr.lab import data, feed
from adlr.lab.data import cifar10
from adlr.lab.errors import InputError
from adlr.lab.models.classifier import mean_picture
from adlr.lab.task import Split, hold_out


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


@given(st.integers(2, 200), st.floats(0.001, 0.5))
def test_validation_is_apart_from_training(count, fraction):
    train, validation = hold_out(Split(torch.arange(count), -torch.arange(count)), fraction)
    assert sorted([*train.inputs.tolist(), *validation.inputs.tolist()]) == list(range(count))
    assert validation.targets.equal(-validation.inputs)
    assert abs(len(validation.inputs) - fraction * count) < 1


def test_an_epoch_shows_each_picture_once_with_its_label():
    split = Split(torch.arange(12).byte().view(12, 1, 1, 1), torch.arange(12))
    stream = feed.Feed(split, 4, seed=0, augment=False)
    epochs = [[next(stream) for _ in range(3)] for _ in range(2)]
    orders = [torch.cat([batch.targets for batch in epoch]).tolist() for epoch in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(12))
    assert orders[0] != orders[1]
    assert all(batch.inputs.flatten().equal(batch.targets) for batch in epochs[0])


@given(st.integers(1, 31), st.integers(1, 31), st.integers(0, 99))
def test_augmentation_gives_shifted_or_mirrored_copies(height, width, seed):
    random = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (5, 3, height, width), generator=random, dtype=torch.uint8)
    for before, after in zip(pixels, feed.shift_and_mirror(pixels, random), strict=True):
        padded = np.pad(before, [(0, 0), (1, 1), (1, 1)], "edge")
        crops = [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]
        assert any(np.array_equal(after, x) for crop in crops for x in (crop, crop[..., ::-1]))
