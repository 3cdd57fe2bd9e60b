"""Listing a detection set in any format that is read."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath
from typing import Sequence

from gossipfl.data.files import list_files, suffix
from gossipfl.data.names import some
from gossipfl.data.notes import Notes
from gossipfl.errors import UsageError
from gossipfl.tasks.yolo.data import paths
from gossipfl.tasks.yolo.data.coco import read_coco
from gossipfl.tasks.yolo.data.data_yaml import read_data_yaml
from gossipfl.tasks.yolo.data.finding import (
    Format,
    format_of_file,
    format_of_folder,
    images_among,
    is_coco,
    is_name_list,
)
from gossipfl.tasks.yolo.data.listing import Entry, ImageIndex, Listing, divided, split_of
from gossipfl.tasks.yolo.data.voc import read_voc

# Such a file is read whatever it looks like, so that a damaged split is reported and not left out.
_COCO_NAME = re.compile(r"(\.coco|instances_[^/]*)\.json$", re.IGNORECASE)


def list_set(data: Path, notes: Notes, *, only_val: bool = False) -> Listing:
    """With `only_val`, a data.yaml's training images need not be there, if it names others."""
    kind = None if os.path.isdir(data) else format_of_file(data)
    if kind is Format.YAML:
        return _list_yaml(data, notes, only_val)
    root = _root(data)
    files = list_files(root, notes)
    images, kind = images_among(files), kind or format_of_folder(root, files)
    if kind is Format.COCO:
        named = [
            name
            for name in files
            if (_COCO_NAME.search(name) or is_coco(root / name))
            and Path(os.path.abspath(data)) in (root, root / name)
        ]
        listing = read_coco(root, named, ImageIndex(images), notes)
    elif kind is Format.VOC:
        listing = read_voc(root, files, ImageIndex(images), notes)
    elif kind is Format.NAMED:
        listing = _list_named(data, root, files, notes)
    else:
        raise UsageError(f"{data} holds no labelled images.")
    if not listing.train:
        raise UsageError(" ".join([f"None of the images of {data} is there.", *notes.lines()]))
    return listing


def paths_to_watch(data: Path) -> set[Path]:
    return paths.paths_to_watch(data) if suffix(data.name) in (".yaml", ".yml") else {_root(data)}


def _root(data: Path) -> Path:
    """Absolute. COCO's own layout has annotations/ beside the images."""
    folder = Path(os.path.abspath(data if os.path.isdir(data) else data.parent))
    return folder.parent if not os.path.isdir(data) and folder.name.lower() == "annotations" else folder


def _list_yaml(file: Path, notes: Notes, only_val: bool) -> Listing:
    found = read_data_yaml(file)
    wanted = (() if only_val and found.val else found.train, found.val)
    (train_roots, train), (val_roots, val) = (paths.find_images(found, entries, notes) for entries in wanted)
    train_entries, val_entries = (
        [Entry(each, paths.label_file(each)) for each in part] for part in (train, val)
    )
    train_from, val_from = (some([str(root) for root in roots]) for roots in (train_roots, val_roots))
    return Listing(found.names, train_entries, val_entries, train_from, val_from)


def _list_named(data: Path, root: Path, files: Sequence[str], notes: Notes) -> Listing:
    """YOLO label files and a list of names. darknet's obj.data may name that, and lists of images."""
    settings = {
        key.lower(): PurePosixPath(value.replace("\\", "/")).name
        for name in [name for name in files if suffix(name) == ".data"][:1]
        for line in paths.listed_lines(root / name)
        for key, value in re.findall(r"^(\w+)\s*=\s*(.+)", line)
    }
    by_base = {PurePosixPath(name).name: name for name in sorted(files, key=len, reverse=True)}
    lists = sorted(filter(is_name_list, files), key=lambda name: (name != data.name, len(name)))
    if not (names_file := by_base.get(settings.get("names", "")) or next(iter(lists), None)):
        raise UsageError(
            f"{root} looks like a detection data set, and nothing names its classes. "
            "List them in a classes.txt there, one to a line, or give --data its data.yaml."
        )
    names = paths.listed_lines(root / names_file)
    if not names:
        raise UsageError(f"{root / names_file} is empty. List the classes in it, one to a line.")
    images = images_among(files)
    index, listed = ImageIndex(images), {}
    for split in ("valid", "train"):
        if file := by_base.get(settings.get(split, "")):
            listed.update(
                dict.fromkeys((index.find(line, file) for line in paths.listed_lines(root / file)), split)
            )
    entries = [
        (
            listed.get(name) or split_of(str(PurePosixPath(name).parent)),
            Entry(root / name, paths.label_file(root / name)),
        )
        for name in images
    ]
    return divided(root, names, entries, notes)
