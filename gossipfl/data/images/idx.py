"""MNIST's IDX format: a file of images and a file of labels for each split."""

from __future__ import annotations

import math
import re
import struct
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Sequence

import numpy as np
from PIL import Image

from gossipfl.data.files import SPLIT_NAMES, VALIDATION_NAMES, read_bytes
from gossipfl.data.holdout import HoldOut, drawn, hashes, numbered
from gossipfl.data.images import pixels
from gossipfl.data.names import some
from gossipfl.data.notes import Notes
from gossipfl.data.reading import Reading
from gossipfl.data.recipe import Recipe
from gossipfl.data.source import Data, Source
from gossipfl.data.split import Share, hold_out
from gossipfl.data.summary import Summary
from gossipfl.errors import UsageError
from gossipfl.weights.tensor_bytes import Array

MAX_IDX_BYTES = 2**30  # unpacked; EMNIST's largest file has 547 MB
MAX_IDX_SAMPLES = 5_000_000  # it has 698,000
_UNSIGNED_BYTES = b"\0\0\x08"
_HELD_OUT = (*VALIDATION_NAMES, "t10k")
_NAME = re.compile(
    rf"(?P<prefix>.*?)(?P<split>train|{'|'.join(_HELD_OUT)})[-_.](?P<part>images|labels)"
    r"([-_.]idx\d([-_.]ubyte)?|[-_.]ubyte)(\.gz)?"
)


def is_idx_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name.rpartition("/")[2].lower()))


def set_of(name: str) -> str:
    """What the files of one data set share: their folder and prefix."""
    path = PurePosixPath(name)
    # Some archives put each file in a folder of its own name.
    wrapped = is_idx_name(path.parent.name) or path.parent.name.lower() in SPLIT_NAMES
    return str((path.parent.parent if wrapped else path.parent) / f"{_fields(name)['prefix']}*")


def _fields(name: str) -> dict[str, str]:
    match = _NAME.fullmatch(name.rpartition("/")[2].lower())
    assert match
    return match.groupdict()


def read_idx(path: Path, dimensions: int) -> Array:
    start = 4 + 4 * dimensions
    header = read_bytes(path, start)
    if len(header) < start:
        raise UsageError(f"{path} is cut short: it has {len(header)} bytes. Copy or download it again.")
    if header[:4] != _UNSIGNED_BYTES + bytes([dimensions]):
        raise UsageError(
            f"{path} is not an IDX file of {dimensions}-dimensional bytes. Copy or download it again."
        )
    shape = struct.unpack(f">{dimensions}I", header[4:])
    size = math.prod(shape)
    if size > MAX_IDX_BYTES or not all(shape[1:]):
        claimed = "x".join(map(str, shape))
        raise UsageError(f"{path} claims {claimed} bytes, and the limit is from 1 to {MAX_IDX_BYTES:,}.")
    if shape[0] > MAX_IDX_SAMPLES:
        raise UsageError(f"{path} claims {shape[0]:,} samples, and the limit is {MAX_IDX_SAMPLES:,}.")
    if dimensions == 3 and (fault := pixels.oversize(*shape[1:])):
        raise UsageError(f"The images in {path} are too large: {fault}.")
    data = read_bytes(path, start + size + 1)  # one more, which also makes gzip verify its checksum
    if len(data) != start + size:
        fault = "is cut short" if len(data) < start + size else "is too long"
        raise UsageError(f"{path} {fault} for its {shape[0]:,} samples. Copy or download it again.")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def write_idx(path: Path, array: Array) -> None:
    header = _UNSIGNED_BYTES + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape)
    path.write_bytes(header + array.astype(np.uint8).tobytes())


class IdxFolder(Source):
    """A data set of IDX files."""

    kind = "images"

    def __init__(
        self, root: Path, files: Sequence[str], share: Share, notes: Notes, reading: Reading
    ) -> None:
        sets = sorted({set_of(name) for name in files})
        if len(sets) > 1:
            raise UsageError(
                f"{root} holds several IDX data sets: {some(sets)}. Give --data one file of one set."
            )
        # Reversed, so that the unpacked form wins where torchvision has left both.
        paths = {(_fields(f)["split"], _fields(f)["part"]): root / f for f in sorted(files, reverse=True)}
        splits = {split for split, _ in paths}
        val = next((split for split in _HELD_OUT if split in splits), None)
        notes.add(
            "Left out sets that are neither for training nor validation", *sorted(splits - {"train", val})
        )
        first = "train"
        if val and reading.scoring:
            first, val = val, None
        images, labels = _read_split(root, paths, first, reading)
        if not len(labels):
            raise UsageError(f"{paths[first, 'images']} holds no images.")
        training = len(labels)
        if val:
            val_images, val_labels = _read_split(root, paths, val, reading)
            if val_images.shape[1:] != images.shape[1:]:
                raise UsageError(
                    f"The train and {val} images in {root} differ in size. Are they of one data set?"
                )
            images, labels = np.concatenate([images, val_images]), np.concatenate([labels, val_labels])
        if _fields(files[0])["prefix"].startswith("emnist"):
            images = images.transpose(0, 2, 1)  # stored mirrored and on their side, unlike what predict gets
        held = np.arange(len(labels)) >= training
        if skipped := reading.skipped_classes(map(str, np.unique(labels).tolist()), notes):
            kept = ~np.isin(labels, list(map(int, skipped)))
            images, labels, held = images[kept], labels[kept], held[kept]
        super().__init__(root, [str(label) for label in labels.tolist()], share, notes)
        self._images, self._numbers = images, labels
        self._image_hashes = hashes(image.tobytes() for image in images)
        self._samples = "grey {2}x{1} images".format(*images.shape)
        self._given = (held, val) if val else None if first == "train" else (~held, first)
        self.divide(HoldOut())

    def summary(self) -> str:
        return Summary(self.kind, max(self._images.shape[1:]), 1).to_json()

    def _hashes(self, recipe: Recipe | None) -> Array:
        return self._image_hashes

    def _propose(self, sides: Array) -> tuple[Array, str]:
        return drawn(numbered(self._keys)), "at random"

    def _released_hold_out(self) -> Array:
        return hold_out(self._numbers)

    def _load(self, recipe: Recipe, y: Array) -> Data:
        train, val = self._rows(self._train), self._rows(self._val)
        return Data(
            _conform(train, recipe),
            y[self._train],
            _conform(val, recipe),
            y[self._val],
            self._fingerprint(self._train, (image.tobytes() for image in train)),
            self._sample_ids(self._train),
        )

    def _rows(self, samples: Array) -> Array:
        """With no copy where they lie together, as a file's do."""
        together = len(samples) and samples[-1] - samples[0] + 1 == len(samples)
        return self._images[samples[0] : samples[-1] + 1] if together else self._images[samples]


def _read_split(
    root: Path, paths: dict[tuple[str, str], Path], split: str, reading: Reading
) -> tuple[Array, Array]:
    for part, dimensions in (("images", 3), ("labels", 1)):
        if (split, part) not in paths:
            raise UsageError(
                f"{root} lacks {split}-{part}-idx{dimensions}-ubyte. Copy it there, gzipped or not."
            )
    images = reading.cached(paths[split, "images"], partial(read_idx, dimensions=3))
    labels = reading.cached(paths[split, "labels"], partial(read_idx, dimensions=1))
    if len(images) != len(labels):
        raise UsageError(
            f"{root} has {len(images):,} {split} images but {len(labels):,} labels. Are they of one data set?"
        )
    return images, labels


def _conform(images: Array, recipe: Recipe) -> Array:
    if images.shape[1:] == (recipe.imgsz, recipe.imgsz):
        x = images[:, None]
    else:
        x = pixels.allocate(len(images), recipe.imgsz, 1)
        for i, image in enumerate(images):
            x[i] = pixels.conform(Image.fromarray(image), recipe.imgsz, 1, recipe.crop, recipe.bicubic)
    # Three equal channels need no more memory than one.
    return x if recipe.channels == 1 else np.broadcast_to(x, (len(x), *recipe.input_shape))
