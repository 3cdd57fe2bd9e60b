"""Reads and checks a detection set. Nothing is written beside it, and no cache file in it is opened."""

from __future__ import annotations

import contextlib
import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Container, Sequence

import numpy as np

from gossipfl.data.files import read_bytes
from gossipfl.data.images import pixels
from gossipfl.data.names import counted, name_hash, some
from gossipfl.data.notes import Notes
from gossipfl.data.reading import Reading
from gossipfl.data.split import HELD_OUT_ONE_IN, Share
from gossipfl.errors import UsageError
from gossipfl.tasks.yolo.data import labels
from gossipfl.tasks.yolo.data.detection_set import DetectionSet, LabelledImage
from gossipfl.tasks.yolo.data.formats import list_set
from gossipfl.tasks.yolo.data.listing import Entry
from gossipfl.weights.tensor_bytes import Array

_HASHED_BYTES = 2**16  # of each image: enough to tell it from any other
_MIN_SIDE = 10
_FEWEST_TO_SPARE = 5  # photos
_EXIF_ORIENTATION, _ROTATED_90 = 274, (5, 6, 7, 8)


@dataclass(frozen=True)
class _Picture:
    """What is kept of an image file."""

    shape: tuple[int, int]
    sha256: Any  # unfinished, for boxes to be added to a copy

    def hash_with(self, data: bytes) -> bytes:
        whole = self.sha256.copy()
        whole.update(data)
        return bytes(whole.digest())


class DetectionReader:
    """Reads one set as often as it changes, and each good file in it only once."""

    def __init__(self, file: Path, share: Share, *, outlines: bool = False) -> None:
        """`outlines` is for segmentation, which cannot use an object that has only a box."""
        self._outlines = outlines
        self.file, self._share = file, share
        self._reading = Reading()
        self._seen: list[Path] = []  # by the present reading

    def read(self, background: Container[Path] | None = None) -> DetectionSet:
        """An image with no label file shows no object if it is in `background`, and is skipped if not.

        Without `background`, all such images show no object.
        """
        notes, self._seen, seen = Notes(), [], False
        found = list_set(self.file, notes)
        train = self._usable(found.train, found.names, background, notes, "training")
        if found.val:
            val = self._usable(found.val, found.names, background, notes, "validation")
            val, seen = _without_copies(val, {image.picture_id for image in train}, notes)
        else:
            val = [image for image in train if _is_held_out(image)]
            if (
                not 0 < len(val) < len(train)
                and len(photos := set(map(_source_photo, train))) >= _FEWEST_TO_SPARE
            ):
                spared = min(photos, key=name_hash)
                val = [image for image in train if _source_photo(image) == spared]
            if not 0 < len(val) < len(train):
                raise UsageError(
                    f"{self.file} has no `val:` line or split, and too few images to hold some out. Add one."
                )
            held = {image.path for image in val}
            train = [image for image in train if image.path not in held]
        self._reading.keep_only(self._seen)
        train = _take_shard(train, self._share)
        if not train:
            raise UsageError(
                f"--shard {self._share.shard} gets none of the images of {self.file}. Use fewer shards."
            )
        description = (
            f"{counted(len(train), 'image')} with {sum(len(image.boxes) for image in train):,} boxes from "
            f"{found.train_from}; {len(val):,} to score on, "
            + (f"from {found.val_from}" if found.val else "held out by file name")
        )
        return DetectionSet(found.names, train, val, description, notes, found.names, seen)

    def read_to_score(self) -> tuple[tuple[str, ...], list[LabelledImage], Notes]:
        """The names and the validation images. With a `val:` line, no training image is needed."""
        notes = Notes()
        found = list_set(self.file, notes, only_val=True)
        if not found.val:
            whole = self.read()
            return whole.classes, whole.val, whole.notes
        trained = set()
        for entry in found.train:
            with contextlib.suppress(OSError):  # then it was not trained on
                trained.add(_hashed(entry.image).digest())
        val = self._usable(found.val, found.names, None, notes, "validation")
        return found.names, _without_copies(val, trained, notes)[0], notes

    def _usable(
        self,
        entries: Sequence[Entry],
        names: Sequence[str],
        background: Container[Path] | None,
        notes: Notes,
        split: str,
    ) -> list[LabelledImage]:
        images, errors, unlabelled = [], [], []
        for entry in entries:
            path, label = entry.image, entry.label
            self._seen += [path, label or path]
            if not (label or background is None or path in background):
                notes.add(
                    "Skipped images until they have a label file, empty if they show no object", str(path)
                )
                continue
            try:
                picture = self._reading.cached(path, _checked_picture)
                found = self._labels(entry, picture, len(names))
                if self._outlines and not all(len(outline) for outline in found.outlines):
                    raise ValueError("an object has no outline, which segmentation needs")
                notes.add(
                    "Dropped a last number that looks like a confidence", *[str(label)] * found.had_confidence
                )
                images.append(_labelled(path, picture, found.boxes, found.outlines * self._outlines, names))
            except pixels.UnreadableImage as error:
                errors.append(f"{path} ({error})")
            except (ValueError, UsageError) as error:
                errors.append(f"{label} ({error})")
            else:
                unlabelled += [] if label else [str(path)]
        if not any(len(image.boxes) for image in images):
            first = entries[0].image
            advice = f"The boxes of images/NAME.jpg belong in labels/NAME.txt, and there are none for {first}"
            raise UsageError(
                f"None of the {split} images of {self.file} has usable boxes. {some(errors) or advice}."
            )
        notes.add("Skipped images that cannot be read, or whose labels are wrong", *errors)
        notes.add("Took images with no label file to show no object", *unlabelled)
        return images

    def _labels(self, entry: Entry, picture: _Picture, classes: int) -> labels.Labels:
        classes = len(entry.class_ids) or classes

        def read(file: Path | None) -> labels.Labels:
            return labels.parse_labels(read_bytes(file, labels.MAX_BYTES + 1) if file else b"", classes)

        if entry.objects is not None:
            (height, width), stated = picture.shape, entry.size
            if min(stated) > 0 and abs(stated[0] / stated[1] * height / width - 1) > 0.1:
                raise ValueError(
                    f"it is for {stated[0]:g}x{stated[1]:g} pixels, and the image has {width}x{height}"
                )
            return labels.from_pixels(entry.objects, *(stated if min(stated) > 0 else (width, height)))
        found = self._reading.cached(entry.label, read) if entry.label else read(None)
        if found.boxes[:, 0].max(initial=0) >= classes:  # a class has gone
            found = read(entry.label)
        if not entry.class_ids:
            return found
        boxes = found.boxes.copy()
        boxes[:, 0] = [entry.class_ids[int(label)] for label in boxes[:, 0]]
        return replace(found, boxes=boxes)


def _checked_picture(path: Path) -> _Picture:
    with pixels.opened(path) as image:
        kind, (width, height) = image.format, image.size
        image.draft(None, (1, 1))  # a JPEG at an eighth of its size shows damage just as well
        image.load()
        with contextlib.suppress(Exception):  # damaged EXIF data is no reason to lose a good image
            if image.getexif().get(_EXIF_ORIENTATION) in _ROTATED_90:
                width, height = height, width
        sha256 = _hashed(path)
    if kind == "GIF" or min(width, height) < _MIN_SIDE:
        raise pixels.UnreadableImage("a GIF" if kind == "GIF" else f"under {_MIN_SIDE} pixels")
    return _Picture((height, width), sha256)


def _hashed(image: Path) -> Any:
    with image.open("rb") as file:
        return hashlib.sha256(file.read(_HASHED_BYTES))


def _labelled(
    path: Path, picture: _Picture, boxes: Array, outlines: tuple[Array, ...], names: Sequence[str]
) -> LabelledImage:
    points = b"".join(outline.tobytes() for outline in outlines)
    by_name = "\n".join(names[int(label)] for label in boxes[:, 0]).encode() + boxes[:, 1:].tobytes() + points
    sample_id, digest = (
        int.from_bytes(picture.hash_with(by_name)[:8], "big"),
        picture.hash_with(boxes.tobytes() + points),
    )
    return LabelledImage(path, picture.shape, boxes, digest, sample_id, outlines, picture.hash_with(b""))


def _without_copies(
    val: list[LabelledImage], trained: Container[bytes], notes: Notes
) -> tuple[list[LabelledImage], bool]:
    """The images to score on, and whether they have to be training images."""
    copies = [str(image.path) for image in val if image.picture_id in trained]
    rest = [image for image in val if image.picture_id not in trained]
    if any(len(image.boxes) for image in rest):
        notes.add("Left out validation images that are training images too", *copies)
        return rest, False
    notes.add(
        "The validation images are training images too, which flatters every score; set others apart", *copies
    )
    return val, True


def _source_photo(image: LabelledImage) -> str:
    """Roboflow names the augmented copies of one photo NAME.rf.HASH. They stay together."""
    return image.path.name.partition(".rf.")[0]


def _is_held_out(image: LabelledImage) -> bool:
    return name_hash(_source_photo(image)) % HELD_OUT_ONE_IN == 0


def _take_shard(images: list[LabelledImage], share: Share) -> list[LabelledImage]:
    """For --split, an image counts as its commonest class."""
    commonest = {
        _source_photo(image): np.bincount(image.boxes[:, 0].astype(int), minlength=1).argmax()
        for image in images
    }
    names = sorted(commonest)
    ours = {names[index] for index in share.take(np.array([commonest[name] for name in names]))}
    return [image for image in images if _source_photo(image) in ours]
