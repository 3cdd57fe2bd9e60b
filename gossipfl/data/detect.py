"""Choosing the reader from what is at --data."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath
from typing import Collection, Sequence

from gossipfl.data.files import list_files, suffix
from gossipfl.data.images import idx
from gossipfl.data.images.image_folder import ImageFolder
from gossipfl.data.images.pixels import is_image_name
from gossipfl.data.names import some_quoted
from gossipfl.data.notes import Notes
from gossipfl.data.reading import Reading
from gossipfl.data.recipe import CLASSIFY
from gossipfl.data.source import Source
from gossipfl.data.split import Share
from gossipfl.data.tables.table import Table
from gossipfl.data.tables.table_files import is_table_name, named_split, read_table_files
from gossipfl.data.tables.usable import open_usable
from gossipfl.errors import UsageError

_KINDS = "a detection set, a folder with one folder of images per class, IDX files, or a CSV file or folder"
_WHOLE = Share()


def open_source(
    path: Path,
    *,
    label: str | None = None,
    ignore: Sequence[str] = (),
    share: Share = _WHOLE,
    reading: Reading | None = None,
) -> Source:
    """Raises UsageError, with one line that names the cause, for anything that cannot be trained on."""
    notes, reading = Notes(), reading or Reading()
    root, files = _files_at(path, notes)
    reading.keep_only(root / name for name in files)
    idx_files = [name for name in files if idx.is_idx_name(name)]
    images = [name for name in files if is_image_name(name)]
    tables = [name for name in files if is_table_name(name) or root != path]
    if has_yolo_layout(files):
        raise UsageError(
            f"{path} is a detection data set, which only a detector can use. Give --data class folders or "
            "tables, or train on it with --task detect."
        )
    kind = reading.recipe.kind if reading.recipe and images and tables else None
    if idx_files or (kind == "images" if kind else mostly_images(images, tables)):
        if reading.task != CLASSIFY:
            raise UsageError(f"--task {reading.task} is for tables, and {path} holds images.")
        if (label is not None or ignore) and not reading.scoring:
            raise UsageError(
                f"--label and --ignore name columns of a table, and {path} holds images. Drop them."
            )
        if idx_files:
            return idx.IdxFolder(root, idx_files, share, notes, reading)
        if not reading.scoring:
            notes.add(
                "Took the folders for classes; add --task detect to learn any boxes in these files instead",
                *_possible_labels(files, images),
            )
        return ImageFolder(root, files, share, notes, reading)
    if not tables:
        raise UsageError(f"Found no data in {path}, only {some_quoted(files, 3)}. --data takes {_KINDS}.")
    notes.add("Skipped files that are not tables", *sorted(set(files) - set(tables)))
    train, val = named_split(tables, notes)

    def open_table(names: Collection[str], notes: Notes) -> Table:
        training, held = ([name for name in part if name in names] for part in (train, val))
        found = read_table_files(root, training, held, label, ignore, notes, reading)
        return Table(path, found, share, notes, reading)

    if reading.watching:
        return open_usable(root, train, val, open_table, notes, reading)
    return open_table(set(tables), notes)


def _files_at(path: Path, notes: Notes) -> tuple[Path, list[str]]:
    if os.path.isdir(path):
        if files := list_files(path, notes):
            return path, files
        raise UsageError(f"The folder {path} is empty. --data takes {_KINDS}.")
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist. --data takes {_KINDS}.")
    if not os.path.isfile(path):
        raise UsageError(f"{path} is neither a file nor a folder. --data takes {_KINDS}.")
    if suffix(path.name) in (".yaml", ".yml"):
        raise UsageError(f"{path} describes a detection data set, and holds no samples to classify.")
    if is_image_name(path.name):
        raise UsageError(f"{path} is a single image. --data takes {_KINDS}.")
    if idx.is_idx_name(path.name):
        beside = {f.name for f in path.parent.glob("*") if idx.is_idx_name(f.name) and os.path.isfile(f)}
        same_set = (name for name in {path.name, *beside} if idx.set_of(name) == idx.set_of(path.name))
        return path.parent, sorted(same_set)
    return path.parent, [path.name]


def mostly_images(images: Sequence[str], tables: Sequence[str]) -> bool:
    # A folder of plots beside a table is no image set, and a list of files beside the images is no table.
    folders = {name.rpartition("/")[0] for name in images} - {""}
    return len(images) > (1 if len(folders) > 1 else 10) * len(tables)


def _possible_labels(files: Sequence[str], images: Sequence[str]) -> list[str]:
    stems = {PurePosixPath(name).stem for name in images}
    return [
        name
        for name in files
        if suffix(name) == ".json" or (suffix(name) in (".xml", ".txt") and PurePosixPath(name).stem in stems)
    ]


def has_yolo_layout(files: Sequence[str]) -> bool:
    # Read as class folders, YOLO's layout would give the one class "images".
    paths = [(name, name.lower().split("/")[:-1]) for name in files]
    return any("labels" in folders and suffix(name) == ".txt" for name, folders in paths) and any(
        "images" in folders and is_image_name(name) for name, folders in paths
    )
