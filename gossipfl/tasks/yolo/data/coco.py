"""COCO JSON: one file for each split, with the images, categories and annotations as lists."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any, List, Optional, Sequence, Union

import msgspec
import numpy as np

from gossipfl.data.files import read_bytes
from gossipfl.data.names import quoted, tidy
from gossipfl.data.notes import Notes
from gossipfl.errors import UsageError
from gossipfl.store.files import decode_text
from gossipfl.tasks.yolo.data.listing import Entry, Listing, PixelObject, divided, split_of
from gossipfl.tasks.yolo.data.matching import Record, match_images

MAX_BYTES = 2**29
_Id = Union[int, str]


class _Image(msgspec.Struct):
    """An entry of `images`."""

    id: _Id
    file_name: str
    width: Optional[float] = None
    height: Optional[float] = None


class _Category(msgspec.Struct):
    """An entry of `categories`."""

    id: _Id
    name: Union[str, int]
    supercategory: Optional[str] = None


class _Annotation(msgspec.Struct):
    """An entry of `annotations`."""

    image_id: _Id
    category_id: _Id
    bbox: Optional[List[float]] = None  # left, top, width and height
    segmentation: Any = None
    iscrowd: Union[bool, int, None] = None


class _Document(msgspec.Struct):
    """One file."""

    images: List[_Image]
    categories: List[_Category]
    annotations: List[_Annotation] = []


def read_coco(root: Path, files: Sequence[str], images: Sequence[str], notes: Notes) -> Listing:
    """Classes are matched by name, as the files of one set may number them differently."""
    documents, faults, names = {}, [], {}
    for name in files:
        try:
            documents[name] = _parse(root / name)
        except ValueError as error:
            faults.append(f"{root / name} is not COCO JSON with boxes: {error!s:.200}.")
    if faults and (not documents or any("captions" not in fault for fault in faults)):
        raise UsageError(f"{faults[0]} Export it again.")
    for name in sorted(documents, key=lambda name: split_of(name) != "train"):
        names.update(dict.fromkeys(_class_names(documents[name]).values()))
    ids = {name: index for index, name in enumerate(names)}
    records, contents = [], []
    for name, document in documents.items():
        classes = {key: ids[each] for key, each in _class_names(document).items()}
        objects: dict[str, list[PixelObject]] = {str(image.id): [] for image in document.images}
        for each in document.annotations:
            if str(each.image_id) not in objects or str(each.category_id) not in classes:
                notes.add("Skipped annotations whose image or category is not listed", name)
            elif each.iscrowd:
                notes.add("Skipped crowd regions", name)
            elif found := _object(each, classes[str(each.category_id)]):
                objects[str(each.image_id)].append(found)
            else:
                notes.add("Skipped annotations with neither a box nor an outline", name)
        for image in document.images:
            records.append(Record(image.file_name, f"{image.file_name} in {name}", name))
            contents.append((objects[str(image.id)], (image.width or 0, image.height or 0)))
    described: dict[str, dict[str, Entry]] = defaultdict(dict)  # by image, then by file
    for record, content, path in zip(records, contents, match_images(records, images, notes)):
        if path:
            described[path][record.file] = Entry(root / path, root / record.file, *content)
    entries, class_names = [], list(names)
    for by_file in described.values():
        entry = _merged(list(by_file.values()), class_names, notes)
        # A file of the whole set says nothing against one that names a split.
        entries += [(split, entry) for split in set(map(split_of, by_file)) - {""} or {""}]
    return divided(root, class_names, entries, notes)


def _merged(entries: Sequence[Entry], names: Sequence[str], notes: Notes) -> Entry:
    """One image as several files describe it. Each class comes from the file that has all its boxes."""
    if len(entries) == 1:
        return entries[0]
    sized = max(entries, key=lambda entry: entry.size)
    by_class: dict[int, dict[Path | None, list[PixelObject]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        for each in entry.objects or ():
            by_class[each[0]][entry.label].append(each)
    objects = []
    for label, by_file in by_class.items():
        boxes = {file: {tuple(np.round(box)) for _, box, _ in found} for file, found in by_file.items()}
        fullest = max(boxes, key=lambda file: (len(boxes[file]), all(each[2] for each in by_file[file])))
        for file in boxes:
            if not boxes[file] <= boxes[fullest]:
                raise UsageError(
                    f"{fullest} and {file} give {sized.image} different boxes of {quoted(names[label])}. "
                    "Move the file that is outdated out of the set."
                )
        objects += by_file[fullest]
    if any(len(entry.objects or ()) != len(objects) for entry in entries):
        notes.add("Merged the boxes of files that list the same images", *(str(e.label) for e in entries))
    return Entry(sized.image, sized.label, objects, sized.size)


def _parse(file: Path) -> _Document:
    data = read_bytes(file, MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UsageError(f"{file} is over the limit of {MAX_BYTES // 2**20} MiB. Export the set as YOLO.")
    try:
        return msgspec.json.decode(decode_text(data).rstrip("\0\x1a"), type=_Document, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(error) from None


def _class_names(document: _Document) -> dict[str, str]:
    """By id, in their order. Roboflow adds one category that only stands above the others."""
    used = {str(each.category_id) for each in document.annotations}
    above = {each.supercategory for each in document.categories if each.supercategory != each.name}
    ordered = sorted(document.categories, key=lambda each: (len(str(each.id)), str(each.id)))
    return {
        str(each.id): tidy(str(each.name))
        for each in ordered
        if str(each.id) in used or each.name not in above
    }


def _object(annotation: _Annotation, label: int) -> PixelObject | None:
    """An outline in several parts goes round each in turn. One given as run lengths is not used."""
    try:
        parts = [
            part for part in msgspec.convert(annotation.segmentation, List[List[float]]) if len(part) >= 6
        ]
    except msgspec.ValidationError:
        parts = []
    closed = [[*part[: len(part) // 2 * 2], *part[: 2 * (len(parts) > 1)]] for part in parts]
    outline = [value for part in (*closed, *(part[:2] for part in closed[-2:0:-1])) for value in part]
    if annotation.bbox and len(annotation.bbox) == 4:
        left, top, width, height = annotation.bbox
        return label, (left, top, left + width, top + height), outline
    xs, ys = outline[::2], outline[1::2]
    return (label, (min(xs), min(ys), max(xs), max(ys)), outline) if outline else None
