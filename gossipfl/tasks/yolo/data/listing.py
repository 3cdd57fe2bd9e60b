"""A detection set's classes, and where each image and its objects are, whatever its format."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence, Tuple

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
    class_ids: Sequence[int] = ()  # the set's id for each of the label file's, if it has a list of its own


@dataclass(frozen=True)
class Listing:
    """The images of each split, and where they were found, in words."""

    names: tuple[str, ...]
    train: list[Entry]
    val: list[Entry]
    train_from: str
    val_from: str = ""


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
