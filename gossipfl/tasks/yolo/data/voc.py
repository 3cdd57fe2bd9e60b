"""Pascal VOC: an XML file for each image, and perhaps lists of each split's images."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath
from typing import Container, Mapping, Sequence
from xml.etree import ElementTree

from gossipfl.data.files import read_bytes, suffix
from gossipfl.data.images.pixels import OPENCV_SUFFIXES
from gossipfl.data.names import some, tidy, union_classes
from gossipfl.data.notes import Notes
from gossipfl.errors import UsageError
from gossipfl.store.files import decode_text
from gossipfl.tasks.yolo.data import labels
from gossipfl.tasks.yolo.data.listing import Entry, Listing, divided, split_of
from gossipfl.tasks.yolo.data.matching import Record, match_images, stem_of
from gossipfl.tasks.yolo.data.paths import listed_lines


def read_voc(root: Path, files: Sequence[str], images: Sequence[str], notes: Notes) -> Listing:
    parsed, faults = {}, []
    for name in (name for name in files if suffix(name) == ".xml"):
        try:
            parsed[name] = _parse(root / name)
        except ValueError as error:
            faults.append(f"{name} ({error})")
    if not parsed:
        raise UsageError(f"None of the Pascal VOC files in {root} can be read: {some(faults)}.")
    notes.add("Skipped label files that cannot be read", *faults)
    names = union_classes([label for label, _ in objects] for _, _, objects in parsed.values())
    ids, listed, entries = {name: index for index, name in enumerate(names)}, _listed_splits(root, files), []
    stems = set(map(stem_of, images))
    unclaimed = stems - set(map(stem_of, parsed))
    records = [Record(_image_path(name, each[0], stems, unclaimed), name) for name, each in parsed.items()]
    for (name, (_, size, objects)), image in zip(parsed.items(), match_images(records, images, notes)):
        if image:
            entry = Entry(root / image, root / name, [(ids[label], box, ()) for label, box in objects], size)
            entries.append((_split(PurePosixPath(name), listed), entry))
    return divided(root, names, entries, notes)


def _image_path(name: str, written: str, stems: Container[str], unclaimed: Container[str]) -> str:
    """Files are often renamed in pairs, which leaves <filename> stale, so the file's own name comes first."""
    file, written = PurePosixPath(name), written.replace("\\", "/")
    if stem_of(name) not in stems and stem_of(written) in unclaimed:
        return f"{file.parent}/{written}"
    return str(file.with_suffix(suffix(written) if suffix(written) in OPENCV_SUFFIXES else ".jpg"))


def _parse(file: Path) -> tuple[str, tuple[float, float], list[tuple[str, list[float]]]]:
    """The image's name and size, and each object's class and corners. Raises ValueError."""
    data = read_bytes(file, labels.MAX_BYTES + 1)
    text = re.sub(r"\A\s*<\?xml.*?\?>", "", decode_text(data)).rstrip("\0\x1a")
    if len(data) > labels.MAX_BYTES or "<!ENTITY" in text:
        raise ValueError(f"over {labels.MAX_BYTES // 2**20} MiB, or it defines entities")
    try:
        tree = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise ValueError(f"not XML: {error}") from None
    if tree.tag != "annotation":
        raise ValueError("not Pascal VOC")

    def number(parent: ElementTree.Element, path: str, default: str = "") -> float:
        try:
            return float(((parent.findtext(path) or "").strip() or default).replace(",", "."))
        except ValueError:
            raise ValueError(f"<{path}> is not a number") from None

    corners = [f"bndbox/{corner}" for corner in ("xmin", "ymin", "xmax", "ymax")]
    objects = [
        (tidy(each.findtext("name") or ""), [number(each, path) for path in corners])
        for each in tree.findall("object")
    ]
    if not all(label for label, _ in objects):
        raise ValueError("an object has no name")
    return (
        (tree.findtext("filename") or "").strip(),
        (number(tree, "size/width", "0"), number(tree, "size/height", "0")),
        objects,
    )


def _listed_splits(root: Path, files: Sequence[str]) -> dict[tuple[PurePosixPath, str], str]:
    """From ImageSets/Main/train.txt and the like, by the folder of ImageSets and the line."""
    found = {}
    for split in ("test", "val", "valid", "train"):
        for name in (name for name in files if name.lower().endswith(f"imagesets/main/{split}.txt")):
            folder = PurePosixPath(name).parents[2]
            for line in listed_lines(root / name):
                parts = line.replace("\\", "/").split("/")
                found[folder, parts[-1]] = found[folder, "/".join(parts[-2:])] = split
    return found


def _split(file: PurePosixPath, listed: Mapping[tuple[PurePosixPath, str], str]) -> str:
    keys = (
        (folder, line) for folder in file.parents for line in (f"{file.parent.name}/{file.stem}", file.stem)
    )
    return next((listed[key] for key in keys if key in listed), split_of(str(file.parent)))
