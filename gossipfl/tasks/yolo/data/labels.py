"""One image's label file: a line for each object, with its class id and a box or an outline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import numpy as np

from gossipfl.data.names import quoted
from gossipfl.store.files import decode_text
from gossipfl.tasks.yolo.data.listing import PixelObject
from gossipfl.weights.tensor_bytes import Array

MAX_BYTES = 2**22
_NO_OUTLINE = np.zeros((0, 2), np.float32)
_MAX_BOXES = 10_000  # the loss needs memory for each box times each anchor
_EDGE_TOLERANCE = 0.01  # labelling tools let a box stand a little over the edge


@dataclass(frozen=True)
class Labels:
    """One image's objects, with coordinates from 0 to 1."""

    boxes: Array  # rows of class, centre x, centre y, width and height
    outlines: tuple[Array, ...]  # for each box, rows of x and y, or none
    had_confidence: bool = False


def from_pixels(objects: Sequence[PixelObject], width: float, height: float) -> Labels:
    """What stands over the edge is cut off. Raises ValueError."""
    found, size = {}, np.array([width, height], np.float64)
    if len(objects) > _MAX_BOXES:
        raise ValueError(f"over {_MAX_BOXES:,} boxes")
    for label, corners, outline in objects:
        low, high = np.sort(np.reshape(corners, (2, 2)) / size, 0).clip(0, 1)
        if not (high > low).all():
            raise ValueError(f"the box {[*corners]} is empty, or outside the image")
        found[(label, *(low + high) / 2, *(high - low))] = (np.reshape(outline, (-1, 2)) / size).clip(0, 1)
    return _labels(found)


def _labels(found: Mapping[tuple[float, ...], Any], had_confidence: bool = False) -> Labels:
    outlines = (
        np.array(each, np.float32).reshape(-1, 2) if len(each) else _NO_OUTLINE for each in found.values()
    )
    return Labels(np.array(list(found), np.float32).reshape(-1, 5), tuple(outlines), had_confidence)


def parse_labels(data: bytes, classes: int) -> Labels:
    """Raises ValueError, naming the line."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"over {MAX_BYTES // 2**20} MiB")
    found, lines, had_confidence = {}, 0, False
    for number, line in enumerate(decode_text(data).replace("\x1a", "").splitlines(), 1):
        try:
            if line.strip() and not line.lstrip().startswith("#"):
                box, outline = _object(line, classes)
                found[box], lines, had_confidence = (
                    outline,
                    lines + 1,
                    had_confidence or len(line.split()) % 2 == 0,
                )
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        if lines > _MAX_BOXES:
            raise ValueError(f"over {_MAX_BOXES:,} boxes")
    return _labels(found, had_confidence)


def _object(line: str, classes: int) -> tuple[tuple[float, ...], list[float]]:
    try:
        # Tools on a German or French Windows write decimal commas.
        label, *values = (float(word.replace(",", ".")) for word in line.split())
    except ValueError:
        raise ValueError(f"{quoted(line.strip())} is not numbers with spaces between") from None
    if len(values) % 2 and len(values) > 4 and 0 <= values[-1] <= 1:  # auto-labelling adds a confidence
        values.pop()
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"{len(values) + 1} numbers, where a box has 5")
    if not (0 <= label < classes and label == int(label)):
        raise ValueError(f"class {label:g}, where the ids are 0 to {classes - 1}")
    if not all(-_EDGE_TOLERANCE <= value <= 1 + _EDGE_TOLERANCE for value in values):
        raise ValueError("coordinates must be from 0 to 1, not in pixels")
    outline = values if len(values) > 4 else []
    if outline:
        (left, *_, right), (top, *_, bottom) = sorted(values[::2]), sorted(values[1::2])
        values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    return (label, *(max(value, 0.0) for value in values)), outline
