"""Listing a detection set in any format that is read."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Sequence

from gossipfl.data.files import list_files, suffix
from gossipfl.data.names import some, tidy
from gossipfl.data.notes import Notes
from gossipfl.errors import UsageError
from gossipfl.tasks.yolo.data import paths
from gossipfl.tasks.yolo.data.coco import read_coco
from gossipfl.tasks.yolo.data.data_yaml import read_data_yaml
from gossipfl.tasks.yolo.data.listing import Entry, Listing, divided, split_of
from gossipfl.tasks.yolo.data.matching import Record, match_images
from gossipfl.tasks.yolo.data.sniffing import (
    Format,
    format_of_file,
    format_of_folder,
    images_among,
    is_coco,
    is_name_list,
)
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
        if os.path.isdir(data):  # a damaged val.json would otherwise change the split in silence
            unread = sorted({name for name in files if suffix(name) == ".json"} - set(named))
            notes.add("Skipped JSON files that are not COCO", *unread)
        listing = read_coco(root, named, images, notes)
    elif kind is Format.VOC:
        listing = read_voc(root, files, images, notes)
    elif kind is Format.NAMED:
        listing = _list_named(data, root, files, notes)
    else:
        raise UsageError(f"{data} holds no labelled images.")
    if not listing.train:
        raise UsageError(" ".join([f"None of the labels of {data} has its image.", *notes.lines()]))
    return listing


def paths_to_watch(data: Path) -> set[Path]:
    return paths.paths_to_watch(data) if suffix(data.name) in (".yaml", ".yml") else {_root(data)}


def _root(data: Path) -> Path:
    """Absolute. COCO's own layout has annotations/ beside the images."""
    folder = Path(os.path.abspath(data if os.path.isdir(data) else data.parent))
    return folder.parent if not os.path.isdir(data) and folder.name.lower() == "annotations" else folder


def _list_yaml(file: Path, notes: Notes, only_val: bool) -> Listing:
    found = read_data_yaml(file)
    optional = only_val and bool(found.val)
    train_roots: list[Path] = []
    train: list[Path] = []
    with contextlib.suppress(UsageError) if optional else contextlib.nullcontext():
        train_roots, train = paths.find_images(found, found.train, Notes() if optional else notes)
    val_roots, val = paths.find_images(found, found.val, notes)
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
    images = images_among(files)
    listed = {}
    for split in ("valid", "train"):
        if file := by_base.get(settings.get(split, "")):
            lines = dict.fromkeys(paths.listed_lines(root / file))
            records = [Record(line, f"{line} in {file}", file) for line in lines]
            listed.update(dict.fromkeys(match_images(records, images, notes), split))
    names, entries = _with_nearest_lists(
        [Entry(root / name, paths.label_file(root / name)) for name in images],
        [root / name for name in (names_file, *lists)],
    )
    splits = (listed.get(name) or split_of(str(PurePosixPath(name).parent)) for name in images)
    return divided(root, names, list(zip(splits, entries)), notes)


def _with_nearest_lists(entries: Sequence[Entry], lists: Sequence[Path]) -> tuple[list[str], list[Entry]]:
    """labelImg writes a list into each folder, in that folder's order. The first list leads the names."""
    by_folder = {file.parent: file for file in reversed(lists)}

    @functools.lru_cache(maxsize=None)
    def nearest(*folders: Path) -> Path | None:
        above = [each for folder in folders for each in (folder, *folder.parents) if each in by_folder]
        return by_folder[max(above, key=lambda each: len(each.parts))] if above else None

    chosen = [nearest(each.label.parent, each.image.parent) if each.label else lists[0] for each in entries]
    read = {file: _names_in(file) for file in dict.fromkeys([lists[0], *chosen]) if file}
    names = list(read[lists[0]])
    ids = {name: index for index, name in enumerate(names)}
    class_ids: dict[Path | None, Sequence[int]] = {None: ()}
    for file, own in read.items():
        for name in own:
            if ids.setdefault(name, len(names)) == len(names):
                names.append(name)
        # A list may repeat a name, so one that agrees keeps its ids.
        class_ids[file] = range(len(own)) if own == names[: len(own)] else [ids[name] for name in own]
    if None in chosen and (odd := [file for file, own in read.items() if own != names[: len(own)]]):
        raise UsageError(
            f"{lists[0]} and {odd[0]} list different classes, and {entries[chosen.index(None)].label} lies "
            "below neither. Copy the list that it was labelled with into its folder."
        )
    return names, [replace(each, class_ids=class_ids[file]) for each, file in zip(entries, chosen)]


def _names_in(file: Path) -> list[str]:
    if names := paths.listed_lines(file):
        return list(map(tidy, names))
    raise UsageError(f"{file} is empty. List the classes in it, one to a line.")
