"""A detection set's classes, and where each image and its objects are, whatever its format."""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Iterable, Sequence, Tuple

from gossipfl.data.files import SPLIT_NAMES, TRAIN_NAMES, validation_name
from gossipfl.data.names import tidy
from gossipfl.data.notes import Notes
from gossipfl.protocol.records import check_classes

# A class id; left, top, right and bottom in pixels; and an outline's x and y in turn, if it has one
PixelObject = Tuple[int, Sequence[float], Sequence[float]]


@dataclass(frozen=True)
class Entry:
    """One image. It has a YOLO label file, or objects in pixels, or neither."""

    image: Path
    label: Path | None = None  # the file that describes it
    objects: Sequence[PixelObject] | None = None
    size: tuple[float, float] = (0, 0)  # the width and height to which the objects refer, if that is stated


@dataclass(frozen=True)
class Listing:
    """The images of each split, and where they were found, in words."""

    names: tuple[str, ...]
    train: list[Entry]
    val: list[Entry]
    train_from: str
    val_from: str = ""


class ImageIndex:
    """Finds an image by a path that was written on another machine."""

    def __init__(self, images: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for name in images:
            self._by_stem[tidy(PurePosixPath(name).stem).casefold()].append(name)

    def find(self, written: str, near: str) -> str | None:
        """Of several, the one whose path ends most like it, and then the nearest to the file `near`."""
        path = PurePosixPath(written.replace("\\", "/"))

        def likeness(name: str) -> tuple[int, bool, int]:
            parts = PurePosixPath(name).parts
            ending = _shared(parts[::-1], path.parts[::-1])
            return ending, split_of(name) == split_of(near), _shared(parts, near.split("/"))

        stems = (tidy(stem).casefold() for stem in (path.stem, path.name))
        return max(
            (name for stem in stems for name in self._by_stem.get(stem, ())), key=likeness, default=None
        )


def _shared(a: Sequence[str], b: Sequence[str]) -> int:
    return sum(takewhile(bool, map(operator.eq, a, b)))


def split_of(name: str) -> str:
    """The first word of a relative path that names a split, as in obj_train_data or instances_val2017."""
    return next((word for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES), "")


def divided(root: Path, names: Sequence[str], entries: Sequence[tuple[str, Entry]], notes: Notes) -> Listing:
    """Each entry comes with its split, or none. Where none is for training, all are."""
    names = tuple(tidy(name.encode("utf-8", "replace").decode()) for name in names)
    check_classes(names, str(root))
    splits = {split for split, _ in entries}
    training = {"", *TRAIN_NAMES} & splits or splits
    wanted = validation_name(splits - training)
    notes.add(
        "Left out sets that are neither for training nor validation", *sorted(splits - {*training, wanted})
    )
    train, val = (
        {each.image: each for split, each in entries if split in part} for part in (training, [wanted])
    )
    return Listing(
        names, list(train.values()), list(val.values()), str(root), f"its {wanted} split" * bool(val)
    )
