"""Folders of pictures as people have them, and predictions from the trained network."""

import json
import shutil
import struct
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import safetensors
from commandline import adlr, results
from PIL import Image, ImageOps
from snippets import examples

from adlr.lab.errors import InputError
from adlr.lab.tasks import data
from adlr.lab.tasks.data import decoding, pictures

ROWS, COLUMNS = np.mgrid[:24, :32]
GREY = (4 * ROWS + 5 * COLUMNS).astype(np.uint8)
COLOUR = np.stack([GREY, 8 * ROWS, 255 - 7 * COLUMNS], 2).astype(np.uint8)
CORNER = (ROWS < 9) & (COLUMNS < 9)
CLASSES = ("chat é", "犬")


def sideways(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned a quarter clockwise
    Image.fromarray(np.rot90(COLOUR)).save(path, exif=exif, quality=98)


def with_a_clear_corner(path):
    alpha = np.where(CORNER, 0, 255).astype(np.uint8)
    Image.fromarray(np.dstack([COLOUR, alpha])).save(path)


def saver(array, mode=None, size=(32, 24), **options):
    def save(path):
        picture = Image.fromarray(array)
        picture = picture.convert(mode) if mode else picture
        (picture if size == picture.size else picture.resize(size)).save(path, **options)

    return save


FORMS = {
    "a.png": (saver(COLOUR), COLOUR),
    "b.JPG": (saver(COLOUR, quality=98), COLOUR),
    "large.jpeg": (saver(COLOUR, size=(1600, 900)), COLOUR),
    "cmyk.jpg": (saver(COLOUR, "CMYK", quality=98), COLOUR),
    "cmyk.tif": (saver(COLOUR, "CMYK"), COLOUR),
    "a.webp": (saver(COLOUR, lossless=True), COLOUR),
    "a.BMP": (saver(COLOUR), COLOUR),
    "really a png.jpg": (saver(COLOUR, format="PNG"), COLOUR),
    "palette.gif": (saver(GREY, "P"), GREY[..., None]),
    "grey.png": (saver(GREY), GREY[..., None]),
    "grey and alpha.png": (saver(GREY, "LA"), GREY[..., None]),
    "16.png": (saver(GREY * np.uint16(257)), GREY[..., None]),
    "16.tiff": (saver((GREY * np.uint16(257)).astype(">u2")), GREY[..., None]),
    "16.pgm": (saver(GREY * np.uint16(257)), GREY[..., None]),
    "turned.jpg": (sideways, COLOUR),
    "clear.png": (with_a_clear_corner, np.where(CORNER[..., None], 255, COLOUR)),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_pixels(name):
    save, expected = FORMS[name]
    save(Path(name))
    pixels = decoding.pixels([Path(name)], (3, 24, 32))[0].permute(1, 2, 0).numpy()
    assert np.abs(pixels.astype(int) - expected).mean() < 1.5


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_picture_keeps_its_upright_size(suffix, orientation):
    exif, path = Image.Exif(), Path(f"a.{suffix}")
    exif[0x0112] = orientation
    Image.fromarray(COLOUR).save(path, exif=exif)
    with Image.open(path) as picture:
        expected = np.asarray(ImageOps.exif_transpose(picture))
    (size,) = decoding.sizes([path], 128)
    np.testing.assert_array_equal(decoding.pixels([path], (3, *size))[0].permute(1, 2, 0), expected)


TURNED = struct.pack("<HHI4s", 274, 3, 1, b"\6")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("tags", "size"),
    [
        (TURNED + struct.pack("<HHI4s", 282, 2, 3, b"72"), (32, 24)),  # a number as text
        (TURNED + struct.pack("<HHII", 34665, 4, 1, 9_999), (32, 24)),  # a pointer past the end
        (struct.pack("<HHI4s", 274, 2, 2, b"6") * 2, (24, 32)),
        (None, (24, 32)),
    ],
)
def test_faulty_metadata_does_not_stop_sound_pixels(suffix, tags, size):
    exif = b"II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4) if tags else b"rubbish"
    Image.fromarray(COLOUR).save(path := Path(f"a.{suffix}"), exif=b"Exif\0\0" + exif)
    assert decoding.sizes([path], 128) == [size]
    assert decoding.pixels([path], (3, *size)).float().mean() == pytest.approx(COLOUR.mean(), abs=2)


def folder(root, count=10, name="{}.png"):
    """The first class is brighter on the right, and the second on the left."""
    random = np.random.default_rng(0)
    for label, side in zip(CLASSES, (COLOUR, COLOUR[:, ::-1]), strict=True):
        Path(root, label).mkdir(parents=True)
        for index in range(count):
            noisy = (side + random.normal(0, 20, side.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(noisy).save(Path(root, label, name.format(index)), "PNG")
    return Path(root)


def test_a_fifth_of_each_class_is_held_out():
    found = data.load(str(folder("pets")))
    assert (found.name, found.classes) == ("pets", CLASSES)
    assert found.train.inputs.shape == (16, 3, 24, 32)
    assert found.test.targets.tolist() == [0, 0, 1, 1]
    assert len({x.numpy().tobytes() for x in (*found.train.inputs, *found.test.inputs)}) == 20


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("Train", "Test"),
        ("train", "val"),
        ("", "test"),
        ("training_set", "test_set"),
        ("seg_train", "seg_test"),
    ],
)
def test_given_splits_are_kept(train, test):
    folder(f"pets/{train}", 3)
    shutil.rmtree(folder(f"pets/{test}", 2) / CLASSES[0])
    found = data.load("pets")
    assert (found.classes, len(found.train.targets)) == (CLASSES, 6)
    assert found.test.targets.tolist() == [1, 1]


@pytest.mark.parametrize("name", ["{}.PNG", "фото {} (copy).png", "{}"])
def test_a_messy_folder_trains_as_the_clean_one(name):
    folder("clean")
    root = folder("my pets [1]/train", name=name)
    (root / CLASSES[0]).rename(root / unicodedata.normalize("NFD", CLASSES[0]))
    for junk in (".DS_Store", "犬/._0.png", "犬/Thumbs.db", "犬/notes.txt", "__MACOSX/犬/0.png"):
        (root / junk).parent.mkdir(parents=True, exist_ok=True)
        (root / junk).write_text("junk")
    (root / "empty").mkdir()
    (root / "犬/loop").symlink_to(root.resolve())
    adlr("train --steps 3 --data clean --out o")
    before = results("o")
    adlr("train --steps 3 --data 'my pets [1]' --out o")  # other data would be refused
    assert results("o") == before
    next((root / "犬").glob("*9*")).unlink()
    adlr("train --steps 3 --data 'my pets [1]' --out o", status=2)


def test_folders_may_nest_deeper_than_pythons_stack():
    deep = folder("pets") / "犬"
    for _ in range(1_100):
        (deep := deep / "a").mkdir()
    Image.fromarray(COLOUR).save(deep / "last.png")
    found = data.load("pets")
    shutil.rmtree("pets")
    assert len(found.train.targets) + len(found.test.targets) == 21


def test_a_test_folder_that_copies_the_training_folder_is_named():
    shutil.copytree(folder("pets/train"), "pets/test")
    assert "100% of the test examples are also in" in adlr("train --data pets --steps 2")
    for path in Path("pets/test/犬").iterdir():
        Image.open(path).rotate(9).save(path)
    assert "50% of the test examples" in adlr("train --data pets --steps 2 --out half")
    assert "test examples" not in adlr("train --data pets/train --steps 2 --out none")


def test_mixed_sizes_are_stretched_to_one():
    Image.new("RGB", (300, 7)).save(folder("pets") / "犬/wide.png")
    assert data.load("pets").train.inputs.shape[1:] == (3, 64, 64)
    assert data.load("pets", size=20).test.inputs.shape[1:] == (3, 20, 20)


@pytest.mark.parametrize("keep", [0, 20, -200])
def test_every_broken_picture_is_named(keep):
    for path in folder("pets").glob("*/3.png"):
        path.write_bytes(path.read_bytes()[:keep])
    output = adlr("train --data pets", status=2)
    assert "cannot read 2 of 20" in output
    assert all(str(Path("pets", label, "3.png")) in output for label in CLASSES)


def test_limits_are_checked_before_any_decoding(monkeypatch):
    monkeypatch.setattr(decoding, "pixels", None)
    folder("pets")
    with pytest.raises(InputError, match=r"5\.6 GiB, and the limit is 4 GiB"):
        data.load("pets", size=10_000)
    with monkeypatch.context() as patch:
        patch.setattr(pictures, "MEMORY_LIMIT", 20 * COLOUR.size - 1)
        with pytest.raises(InputError, match="the limit is"):
            data.load("pets")
    for side in (11_000, 60_000):
        Path("pets/犬/huge.pgm").write_bytes(f"P5 {side} {side} 255\n".encode())
        with pytest.raises(InputError, match=r"huge\.pgm: it has more than 120,000,000 pixels"):
            data.load("pets")


@pytest.mark.parametrize(
    ("moved", "to", "message"),
    [
        ("test/犬", "test/dog", "nothing to train on: dog"),
        ("train/犬", "dog", "two or more classes, and has chat é"),
    ],
)
def test_a_wrong_layout_is_explained(moved, to, message):
    folder("pets/train", 2), folder("pets/test", 2)
    Path("pets", moved).rename(Path("pets", to))
    assert message in adlr("train --data pets", status=2)


def test_a_class_may_be_named_like_a_split():
    folder("things", 3)
    Path("things/犬").rename("things/train")
    shutil.copytree("things/train", "things/test_tube")
    assert data.load("things").classes == ("chat é", "test_tube", "train")
    Path("things/test_tube").rename("things/test")
    assert "test has no subfolders" in adlr("train --data things", status=2)
    shutil.rmtree("things/test")
    folder("things/train", 2)
    assert "chat é would not be read" in adlr("train --data things", status=2)


def test_predictions_from_the_saved_weights():
    folder("pets")
    adlr("train --data pets --optimizer adlr-adamw --steps 40 --out runs/pets")
    with safetensors.safe_open("runs/pets/model.safetensors", "pt") as file:
        about = file.metadata()
    assert (json.loads(about["classes"]), about["shape"]) == (list(CLASSES), "[3, 24, 32]")
    sideways(Path("photo.jpg"))
    assert adlr("predict runs/pets photo.jpg pets/犬/0.png").split("\t")[1::2] == list(CLASSES)
    lines = [line.split("\t") for line in adlr("predict runs/pets pets").splitlines()]
    assert len(lines) == len(list(Path("pets").rglob("*.png")))
    assert all(Path(path).parent.name == label for path, label, _ in lines)
    assert "holds no pictures" in adlr("predict runs/pets runs", status=2)
    exec(examples("docs/your-data.md", "Predicting")[0], names := {})
    assert (names["label"], names["probability"] > 0.9) == (CLASSES[0], True)
    whole = Path("runs/pets/model.safetensors").read_bytes()
    Path("runs/pets/model.safetensors").write_bytes(
        whole[: len(whole) // 2].ljust(len(whole), b"\0")
    )
    assert "fails its checksum" in adlr("predict runs/pets photo.jpg", status=2)
    Path("runs/pets/model.safetensors").write_text("not weights")
    assert "damaged" in adlr("predict runs/pets photo.jpg", status=2)
