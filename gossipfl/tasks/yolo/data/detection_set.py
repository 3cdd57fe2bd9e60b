"""The images and boxes that a node trains and scores on."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Collection, Sequence

import numpy as np

from gossipfl.data.notes import Notes
from gossipfl.store.files import write_atomically
from gossipfl.weights.tensor_bytes import Array

RESOLVED_YAML = "resolved/data.yaml"  # in the state folder
_LISTS = {"train": "train.txt", "val": "val.txt"}


@dataclass(frozen=True)
class LabelledImage:
    """A readable image, with its boxes and two hashes of both."""

    path: Path
    shape: tuple[int, int]  # height and width
    boxes: Array
    digest: bytes  # with the classes as ids
    sample_id: int  # with the classes as names, so it stays when they are numbered anew
    outlines: tuple[Array, ...] = ()  # one for each box, if the set is read for segmentation
    picture_id: bytes = b""  # a hash of the image alone


@dataclass(frozen=True)
class DetectionSet:
    """This node's training and validation images."""

    classes: tuple[str, ...]  # by the ids in `boxes`
    train: list[LabelledImage]
    val: list[LabelledImage]
    description: str
    notes: Notes
    label_names: tuple[str, ...]  # by the ids in the label files, as data.yaml lists them
    seen: bool = False  # the validation images are training images too

    @property
    def data_id(self) -> str:
        """Equal for two copies of a set, wherever they lie and whatever their files are called."""
        return hashlib.sha256(b"".join(sorted(image.digest for image in self.train))).hexdigest()[:32]

    @property
    def sample_ids(self) -> Array:
        return np.array([image.sample_id for image in self.train], np.uint64)

    def same_as(self, other: DetectionSet) -> bool:
        def contents(data: DetectionSet) -> object:
            images = [[(image.path, image.digest) for image in split] for split in (data.train, data.val)]
            return data.classes, data.label_names, images

        return contents(self) == contents(other)

    def for_classes(self, classes: tuple[str, ...]) -> DetectionSet:
        """With the ids of a model that has these classes, which include ours."""
        if classes[: len(self.classes)] == self.classes:
            return replace(self, classes=classes)
        position = {name: index for index, name in enumerate(classes)}
        ids = np.array([position[name] for name in self.classes], np.float32)

        def renumbered(image: LabelledImage) -> LabelledImage:
            boxes = np.column_stack([ids[image.boxes[:, 0].astype(int)], image.boxes[:, 1:]])
            if np.array_equal(boxes, image.boxes):
                return image
            return replace(image, boxes=boxes, digest=hashlib.sha256(image.digest + boxes.tobytes()).digest())

        train, val = (list(map(renumbered, split)) for split in (self.train, self.val))
        return replace(self, classes=classes, train=train, val=val)

    def write(self, file: Path) -> None:
        """A data.yaml that Ultralytics resolves from anywhere, with a list of each split's usable images."""
        file.parent.mkdir(exist_ok=True)
        for name, images in zip(_LISTS.values(), (self.train, self.val)):
            lines = b"".join(os.fsencode(image.path) + b"\n" for image in images)
            write_atomically(file.with_name(name), lines)
        ours = set(self.label_names)
        table = {**_LISTS, "names": [*self.label_names, *(name for name in self.classes if name not in ours)]}
        write_atomically(file, json.dumps(table, indent=2, ensure_ascii=False).encode() + b"\n")


def showing(images: Sequence[LabelledImage], labels: Collection[int]) -> list[LabelledImage]:
    """With only the boxes of those classes, and without the images that show only others."""
    kept = ((image, np.isin(image.boxes[:, 0], list(labels))) for image in images)
    return [
        replace(image, boxes=image.boxes[shown], outlines=tuple(compress(image.outlines, shown)))
        for image, shown in kept
        if shown.any() or not len(image.boxes)
    ]


def images_written_to(file: Path) -> set[Path] | None:
    """Of the set that was last written there, if there is one."""
    try:
        lines = [line for name in _LISTS.values() for line in file.with_name(name).read_bytes().splitlines()]
    except OSError:
        return None
    return {Path(os.fsdecode(line)) for line in lines}
