"""Which tool has written a detection set, going by the names and first bytes of its files."""

from __future__ import annotations

import contextlib
import os
import re
from enum import Enum
from pathlib import Path, PurePosixPath
from typing import Iterable, Sequence

from gossipfl.data.detect import has_yolo_layout
from gossipfl.data.files import list_files, read_bytes, suffix
from gossipfl.data.images.pixels import OPENCV_SUFFIXES
from gossipfl.data.notes import Notes
from gossipfl.errors import UsageError
from gossipfl.store.files import decode_text

_NAME_LISTS = ("classes.txt", "labels.txt", "label_list.txt", "predefined_classes.txt", "_darknet.labels")
_LOOKED_AT = 8  # files of each kind
_HEAD_BYTES = 2**16
# What is not read, by the ending and a mark of its files.
_OTHER_TOOLS = (
    (".json", r'"shapes"\s*:', "LabelMe"),
    (".json", r'"coordinates"\s*:', "CreateML"),
    (".json", r'"rectanglelabels"', "Label Studio"),
    (".xml", r"<annotations>", "CVAT XML"),
    (".csv", r"\A.*\bx_?min\b.*\by_?max\b", "CSV"),
)


class Format(Enum):
    """How a set's classes and boxes are written."""

    YAML = "data.yaml"
    COCO = "COCO JSON"
    VOC = "Pascal VOC"
    NAMED = "YOLO labels with a list of names, as in darknet"


def format_of_file(file: Path) -> Format | None:
    ending = suffix(file.name)
    if ending in (".yaml", ".yml"):
        return Format.YAML
    if not os.path.isfile(file):
        return None
    if is_name_list(file.name) and (ending != ".txt" or file.name.lower() == "classes.txt"):
        return Format.NAMED if ending != ".names" or images_among(list_files(file.parent, Notes())) else None
    if ending == ".data" and re.search(r"(?m)^\s*(names|train)\s*=", _head(file)):
        return Format.NAMED
    if ending == ".xml" and "<annotation>" in _head(file):
        raise UsageError(f"{file} is one image's part of a Pascal VOC set. Give --data the set's folder.")
    return Format.COCO if is_coco(file) else None


def format_of_folder(root: Path, files: Sequence[str]) -> Format | None:
    stems = {PurePosixPath(name).stem for name in images_among(files)}
    if not stems:
        return None
    if any(is_coco(root / name) for name in _first(files, ".json")):
        return Format.COCO
    if any(re.search(r"<annotation[\s>]", _head(root / name)) for name in _first(files, ".xml")):
        return Format.VOC
    beside = (name for name in files if PurePosixPath(name).stem in stems)
    if any(re.match(r"\s*\d+(\s+[-\d.,e]+){4}", _head(root / name)) for name in _first(beside, ".txt", 200)):
        return Format.NAMED
    for ending, mark, tool in _OTHER_TOOLS:
        for name in _first(files, ending):
            if re.search(mark, _head(root / name)):
                raise UsageError(
                    f"{root} is a detection set in {tool} format, going by {name}. gossipfl does not "
                    "read that: export it as YOLO, COCO JSON or Pascal VOC."
                )
    return Format.NAMED if has_yolo_layout(files) else None


def images_among(files: Iterable[str]) -> list[str]:
    return [name for name in files if suffix(name) in OPENCV_SUFFIXES]


def is_name_list(name: str) -> bool:
    return suffix(name) == ".names" or PurePosixPath(name).name.lower() in _NAME_LISTS


def is_coco(file: Path) -> bool:
    marks = r'"(images|annotations|categories|licenses)"\s*:\s*\['
    head = _head(file) if suffix(file.name) == ".json" else ""
    return head.lstrip().startswith("{") and bool(re.search(marks, head))


def _first(files: Iterable[str], ending: str, most: int = _LOOKED_AT) -> list[str]:
    return [name for name in files if suffix(name) == ending][:most]


def _head(file: Path) -> str:
    with contextlib.suppress(UsageError):
        return decode_text(read_bytes(file, _HEAD_BYTES))
    return ""
