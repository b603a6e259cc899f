"""Picture files to pixels, the same way for training and for prediction."""

import struct
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from adlr.lab.errors import InputError

# Listed, since Pillow would hand some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
TURNS = {  # by EXIF's orientation
    **{2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"},
    **{6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"},
}
PIXEL_LIMIT = 120_000_000
THREADS = 4
NAMED = 10  # broken files in one message
PREPROCESSING = (
    "turned upright by EXIF; 16 bits scaled to 8; transparency laid over white; stretched to the "
    "shape with a bicubic filter; values from 0 to 255. The model subtracts the tensor `mean`."
)


def is_picture(path: Path) -> bool:
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except UnidentifiedImageError:
        return False


def sizes(paths: Sequence[Path], kept_side: int) -> list[tuple[int, int]]:
    """Heights and widths. Only pictures small enough to keep theirs are turned upright first."""

    def measure(_: int, picture: Image.Image) -> tuple[int, int]:
        tagged = picture.format == "TIFF" or picture.info.keys() & {"exif", "xmp"}
        return (_upright(picture) if tagged and max(picture.size) <= kept_side else picture).size[
            ::-1
        ]

    return _each(paths, measure)


def pixels(paths: Sequence[Path], shape: Sequence[int]) -> Tensor:
    """uint8, with one picture of (1 or 3 channels, height, width) for each path."""
    channels, height, width = shape
    result = np.empty((len(paths), *shape), np.uint8)

    def decode(index: int, picture: Image.Image) -> None:
        picture.draft(None, (4 * max(shape),) * 2)  # large JPEGs decode at a fraction of their size
        plain = _rgb(_upright(picture)).convert("RGB" if channels == 3 else "L")
        small = plain.resize((width, height), Image.Resampling.BICUBIC)
        result[index] = np.atleast_3d(np.asarray(small)).transpose(2, 0, 1)

    _each(paths, decode)
    return torch.from_numpy(result)


def _upright(picture: Image.Image) -> Image.Image:
    """Pillow's own function also rewrites the metadata, and fails on any faulty tag."""
    picture.load()  # which turns a TIFF, and drops its tag
    try:
        turn = TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except SyntaxError, ValueError, TypeError, struct.error:
        turn = None
    return picture if turn is None else picture.transpose(Image.Transpose[turn])


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.mode == "F" or picture.mode.startswith("I"):  # Pillow would clip these at 255
        values = np.asarray(picture)
        if picture.mode == "F" or values.min() < 0 or values.max() > 65_535:
            raise ValueError("its 32-bit values have no agreed range; save it with 8 or 16 bits")
        picture = Image.fromarray((values / np.float32(257)).round().astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _each[Found](paths: Sequence[Path], action: Callable[[int, Image.Image], Found]) -> list[Found]:
    """Tries every file before it fails, so that one message names the broken ones."""
    found: dict[int, Found] = {}
    broken = []

    def attempt(indices: range) -> None:
        for index in indices:
            try:
                with Image.open(paths[index], formats=FORMATS) as picture:
                    if picture.width * picture.height > PIXEL_LIMIT:
                        raise Image.DecompressionBombError
                    found[index] = action(index, picture)
            except Image.DecompressionBombError:
                broken.append(f"{paths[index]}: it has more than {PIXEL_LIMIT:,} pixels")
            except UnidentifiedImageError:
                broken.append(f"{paths[index]}: it is damaged, or none of {', '.join(FORMATS)}")
            except (OSError, ValueError, SyntaxError) as error:
                broken.append(f"{paths[index]}: {error}")

    with warnings.catch_warnings(), ThreadPoolExecutor(THREADS) as pool:
        warnings.filterwarnings("ignore", module="PIL")  # of large pictures and faulty metadata
        list(pool.map(attempt, [range(first, len(paths), THREADS) for first in range(THREADS)]))
    if broken:
        lines = [f"cannot read {len(broken)} of {len(paths)} pictures:", *sorted(broken)[:NAMED]]
        raise InputError("\n  ".join(lines))
    return [found[index] for index in range(len(paths))]
