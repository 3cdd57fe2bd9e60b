"""Any image as the square of bytes that a recipe asks for. Training and prediction both come through here."""

from __future__ import annotations

import os
import tempfile
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from gossipfl.data.files import suffix
from gossipfl.errors import UsageError
from gossipfl.weights.tensor_bytes import Array

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # as in JPEG; scaling takes memory in proportion to it
MAX_IMAGE_BYTES = 512 * 2**20  # of a file: that many pixels in 16-bit colour, not compressed
MAX_RAM_BYTES = 512 * 2**20  # of one array: a Jetson Nano has 4 GB, shared with its GPU
GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
OPENCV_SUFFIXES = (".bmp", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")  # OpenCV reads these
_SUFFIXES = (*OPENCV_SUFFIXES, ".gif", ".pbm", ".pgm", ".ppm")
# Pillow goes by content, and some of its other formats (EPS) start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_FILTERS = getattr(Image, "Resampling", Image)  # moved in Pillow 9.1


class UnreadableImage(Exception):
    """Its text is the reason, in a few words."""


def is_image_name(name: str) -> bool:
    return suffix(name) in _SUFFIXES


def oversize(width: int, height: int) -> str:
    """The limit that such an image is past, or nothing."""
    if width * height > MAX_PIXELS:
        return f"over {MAX_PIXELS:,} pixels"
    return f"over {MAX_SIDE:,} pixels on a side" if max(width, height) > MAX_SIDE else ""


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Reads only the header. Pixels are decoded on use, so faults inside the block are caught too."""
    try:
        if os.stat(path).st_size > MAX_IMAGE_BYTES:
            raise UnreadableImage(f"over {MAX_IMAGE_BYTES // 2**20} MiB")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # odd EXIF data and the like, once per file
            with Image.open(path, formats=_FORMATS) as image:
                if fault := oversize(*image.size):
                    raise UnreadableImage(fault)
                yield image
    except Image.DecompressionBombError:
        raise UnreadableImage(f"over {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage("not an image") from None
    except (MemoryError, UnreadableImage):
        raise
    except Exception as error:  # Pillow's decoders raise nearly every type on damaged files
        raise UnreadableImage(getattr(error, "strerror", None) or "cut short or damaged") from None


def conform(image: Image.Image, size: int, channels: int, crop: float = 0, bicubic: bool = False) -> Array:
    """uint8 CHW. It is stretched, as a crop could cut the subject off, unless a model asks for one."""
    image.draft(None, (2 * size, 2 * size))  # JPEG decodes several times faster at a fraction of its size
    image, box = upright(image).convert("L" if channels == 1 else "RGB"), None
    if crop:
        (width, height), side = image.size, min(image.size) * min(crop, 1)
        box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    image = image.resize((size, size), _FILTERS.BICUBIC if bicubic else _FILTERS.BILINEAR, box)
    return np.asarray(image).reshape(size, size, channels).transpose(2, 0, 1)


def upright(image: Image.Image) -> Image.Image:
    """As a viewer shows it: turned the right way up, with 8 bits, and on white where it is transparent."""
    image.load()
    with suppress(Exception):  # damaged EXIF data is no reason to lose a sound picture
        image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns a 16-bit image white.
    values = np.nan_to_num(np.asarray(image).astype(np.float32))
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    return Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))


def allocate(count: int, size: int, channels: int) -> Array:
    """Room for images: in memory, or past the limit in a nameless file that goes with the process."""
    shape = (count, channels, size, size)
    needed = count * channels * size * size
    if needed <= MAX_RAM_BYTES:
        return np.empty(shape, np.uint8)
    # /tmp is often held in memory itself.
    folder = os.environ.get("TMPDIR") or (
        "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
    )
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):  # else a full disk shows only later, as SIGBUS
                os.posix_fallocate(file.fileno(), 0, needed)
            return np.memmap(file, np.uint8, "w+", shape=shape)
    except OSError as error:
        raise UsageError(
            f"Cannot keep {needed / 1e9:.1f} GB of decoded images in {folder}: {error.strerror}. "
            "Lower --imgsz, or set TMPDIR to a folder with more room."
        ) from None
