"""Telling a detection set from other data."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Sequence

from gossipfl.data.detect import has_yolo_layout, mostly_images
from gossipfl.data.files import SPLIT_NAMES, list_files
from gossipfl.data.names import caseless
from gossipfl.data.notes import Notes
from gossipfl.data.tables.table_files import is_table_name
from gossipfl.errors import UsageError
from gossipfl.tasks.yolo.data.formats import list_set
from gossipfl.tasks.yolo.data.sniffing import format_of_file, format_of_folder, images_among

_NO_CLASS = re.compile(
    rf"|.*(images?|imgs?|pictures|photos|frames|data|default|{'|'.join(SPLIT_NAMES)})\d*", re.I
)
# Folders that say where or when their images were taken.
_ORIGIN = re.compile(
    r"(cam|camera|site|batch|video|clip|seq|scene|session|task|job)[ _-]?(\d+|[a-z])|\d{4}-\d\d-\d\d.*", re.I
)


def find_detection_set(data: Path, *, boxes: bool | None = None) -> Path | None:
    """The file or folder to read, if --data names a detection set. Raises UsageError for an unknown kind.

    `boxes` is whether the user asks for detection, which decides for class folders that come with boxes.
    """
    if not os.path.isdir(data):
        return data if format_of_file(data) else None
    for name in ("data.yaml", "data.yml", "dataset.yaml"):
        if os.path.isfile(data / name) and (os.path.isdir(data / "labels") or any(data.glob("*/labels"))):
            return data / name
    try:
        files = list_files(data, Notes())
    except UsageError:
        return None  # the other readers say why
    folders = {_class_folder(name.split("/")) for name in images_among(files)}
    may_classify = not boxes and len(folders - {""}) > 1 and not has_yolo_layout(files)
    if may_classify and (boxes is False or _are_classes(folders - {""}, data, files)):
        return None
    return data if format_of_folder(data, files) else None


def _class_folder(path: Sequence[str]) -> str:
    """The folder that a classifier would take for an image's class, if its name could be one."""
    folders = path[:-1]
    below_split = (below for above, below in zip(folders[:3], folders[1:]) if above.lower() in SPLIT_NAMES)
    folder = next(below_split, folders[0] if folders else "")
    return "" if _NO_CLASS.fullmatch(folder) else folder


def _are_classes(folders: set[str], data: Path, files: Sequence[str]) -> bool:
    """A classifier's set may come with boxes too, so folders are classes unless something says otherwise."""
    origins = all(map(_ORIGIN.fullmatch, folders))
    try:
        listing = list_set(data, Notes())
    except UsageError:
        return not origins
    images, root = images_among(files), os.path.abspath(data)
    if not mostly_images(images, list(filter(is_table_name, files))):
        return False  # the label files would be read as tables
    labelled = [entry for entry in (*listing.train, *listing.val) if entry.label]
    shown: dict[str, set[int]] = defaultdict(set)
    for entry in labelled:
        folder = _class_folder(entry.image.relative_to(root).parts)
        shown[folder].update(each[0] for each in entry.objects or ())
    if set(shown) == {""}:
        return False  # the folders hold masks or previews, as in Pascal VOC's own layout
    if _named_alike(folders, listing.names):
        return True
    # healthy/ and sick/ may have a box round each leaf, but hardly boxes of several other classes.
    other_classes = any(len(ids) > 1 for ids in shown.values()) or any(e.objects is None for e in labelled)
    return not (origins or (other_classes and 2 * len(labelled) > len(images)))


def _named_alike(folders: set[str], names: Sequence[str]) -> bool:
    """By the words that tell folders apart: "dog" names dogs/ or 02-Dog/, not dog_day/ beside dog_night/."""
    words = [_words(folder) for folder in folders]
    telling = _words(" ".join(names)) - set.intersection(*words)
    return 2 * sum(not each.isdisjoint(telling) for each in words) >= len(words)


def _words(text: str) -> set[str]:
    return {word.rstrip("s") for word in re.findall(r"[^\W_]+", caseless(text))}
