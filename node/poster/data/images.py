"""Reads a folder that holds a folder of images for each class."""

import struct
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from market.base.text import printable
from market.compute.program.tensors import Array
from market.compute.training.columns import INPUT, LABEL
from node.poster.data.classes import unknown_class
from node.poster.data.examples import BLOCK_BYTES, Examples, Reading
from node.poster.data.faults import DataError, quote
from node.poster.data.spool import Spool, spooled

MAX_PIXELS = 1 << 26
MAX_DEFAULT_SIZE = 224

# Pillow goes by the content, and would hand a file that holds PostScript to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error)


def read_images(
    folder: Path,
    files: list[tuple[str, ...]],
    reading: Reading,
    scratch: Path,
    like: Examples | None,
) -> Examples:
    """Read the images. Each of `files` is the parts of a path, of which the first is the class."""
    names = [unicodedata.normalize("NFC", parts[0]) for parts in files]
    classes = _classes(names, like)
    numbers = {name: number for number, name in enumerate(classes)}
    preprocessing: dict[str, object] = {
        "orientation": "as the EXIF tag says",
        "mode": "RGB, over white where transparent; of 16 bits, the high 8",
        "layout": "uint8 from 0 to 255: channel, height, width",
    }
    resize = reading.resize
    if resize is None:
        size = _size(folder, files, reading, like)
        resize = partial(square, size=size)
        preprocessing |= {
            "crop": "first, to the central square: left = (width - side) // 2, and top likewise",
            "size": size,
            "resample": "Pillow's Image.resize((size, size), BILINEAR)",
        }
    x, y, block = Spool(scratch), Spool(scratch), list[Array]()
    shape = None
    for index, parts in enumerate(files, 1):
        pixels = load_image(folder, parts, resize)
        if pixels.shape != (shape := shape or pixels.shape):
            raise DataError(
                f"{_name(parts)} is resized to {pixels.shape}, and the first image to {shape}. "
                "Crop the images to one shape."
            )
        block.append(pixels)
        if index == len(files) or len(block) * pixels.nbytes >= BLOCK_BYTES // 4:
            x.add(np.stack(block))
            block.clear()
    y.add(np.array([numbers[name] for name in names], np.int64))
    examples = spooled({INPUT: x, LABEL: y}, classes)
    return replace(examples, preprocessing=preprocessing, format="images")


def load_image(
    folder: Path, parts: tuple[str, ...], resize: Callable[[Image.Image], Array]
) -> Array:
    with _opened(folder, parts) as image:
        colours = _rgb(image)
    return np.asarray(resize(colours), np.uint8)


def _classes(names: list[str], like: Examples | None) -> tuple[str, ...]:
    found = tuple(sorted(set(names)))
    if garbled := [name for name in found if name.encode(errors="replace").decode() != name]:
        raise DataError(f"The name of the folder {quote(garbled[0])} is not UTF-8. Rename it.")
    if like is None:
        if len(found) == 1:
            raise DataError(
                f"Every image is in {quote(found[0])}. Name the folder that holds a folder for "
                "each class, and give at least two classes."
            )
        return found
    if like.classes is None or len(like.columns[0].shape) != 3:
        raise DataError("The training data is not a folder of images. Give both in one format.")
    if unknown := sorted(set(found) - set(like.classes)):
        raise DataError(f"Among the folders, {unknown_class(unknown[0], like.classes)}")
    return like.classes


def _size(
    folder: Path, files: list[tuple[str, ...]], reading: Reading, like: Examples | None
) -> int:
    if like is not None:
        return like.columns[0].shape[-1]
    if reading.image_size is not None:
        return reading.image_size
    sides: Counter[int] = Counter()
    for parts in files:
        with _opened(folder, parts) as image:
            sides[min(*image.size, MAX_DEFAULT_SIZE)] += 1
    return max(sides, key=lambda side: (sides[side], side))


@contextmanager
def _opened(folder: Path, parts: tuple[str, ...]) -> Iterator[Image.Image]:
    with folder.joinpath(*parts).open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns of odd metadata, and of sizes checked below.
        try:
            with Image.open(file, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        except Image.DecompressionBombError:
            raise DataError(
                f"{_name(parts)} is over the limit of {MAX_PIXELS:,} pixels. Scale it down."
            ) from None
        except _DAMAGE:
            raise DataError(
                f"{_name(parts)} is damaged, or not an image of a kind that can be read. "
                "Save it again as PNG or JPEG, or remove it."
            ) from None


def _rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255, and not scale them.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 1 << 16:
            raise ValueError("the range of its values is unknown")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def square(image: Image.Image, size: int) -> Array:
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    square = image.crop((left, top, left + side, top + side))
    return np.asarray(square.resize((size, size), Image.Resampling.BILINEAR)).transpose(2, 0, 1)


def _name(parts: tuple[str, ...]) -> str:
    return printable("/".join(parts))
