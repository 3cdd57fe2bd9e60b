"""The inputs of `predict`, read exactly as the training data was."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from gossipfl.data.files import list_files
from gossipfl.data.images import pixels
from gossipfl.data.names import column_key, counted, quoted, some_quoted
from gossipfl.data.notes import Notes
from gossipfl.data.recipe import Recipe
from gossipfl.data.source import KIND_IN_WORDS
from gossipfl.data.tables.cells import is_gap_among_numbers
from gossipfl.data.tables.features import encode, read_categories, read_numbers
from gossipfl.data.tables.sheet import Sheet, read_sheet
from gossipfl.data.tables.table_files import is_table_name
from gossipfl.data.tables.windows import Windows, rows_needed_before
from gossipfl.errors import UsageError
from gossipfl.weights.tensor_bytes import Array

IMAGE_BATCH = 16
ROW_BATCH = 4096


def read_batches(inputs: Sequence[Path], recipe: Recipe, notes: Notes) -> Iterator[tuple[list[str], Array]]:
    """Batches, with each sample's origin. A bad file is an error if named, and a note if in a folder."""
    files = [(file, file == path) for path in inputs for file in _files(path, recipe, notes)]
    step = IMAGE_BATCH if recipe.kind == "images" else 1
    for start in range(0, len(files), step):
        sources, parts = [], []
        for path, named in files[start : start + step]:
            try:
                places, x = _image(path, recipe) if recipe.kind == "images" else _rows(path, recipe, notes)
            except UsageError as error:
                if named:
                    raise
                notes.add("Skipped files", str(error).split(". ")[0].rstrip("."))
                continue
            sources += places
            parts.append(x)
        if parts:
            x, size = np.concatenate(parts), max(ROW_BATCH // recipe.window, 1)
            if recipe.window > 1:  # of one file, whose last rows are those that have a source
                ends = np.arange(len(x) - len(sources), len(x))
                x = Windows(x, ends, np.zeros(len(ends), np.int64), recipe.window)
            for row in range(0, len(x), size):
                yield sources[row : row + size], x[row : row + size]


def _files(path: Path, recipe: Recipe, notes: Notes) -> list[Path]:
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist.")
    if not os.path.isdir(path):
        if recipe.kind == "table" and pixels.is_image_name(path.name):
            raise UsageError(f"{path} is an image, and this model takes a table.")
        return [path]
    names = list_files(path, notes)
    suits = pixels.is_image_name if recipe.kind == "images" else is_table_name
    if not any(map(suits, names)):
        raise UsageError(f"This model takes {KIND_IN_WORDS[recipe.kind]}, and the folder {path} holds none.")
    notes.add("Skipped files of another kind", *(str(path / name) for name in names if not suits(name)))
    return [path / name for name in names if suits(name)]


def _image(path: Path, recipe: Recipe) -> tuple[list[str], Array]:
    try:
        with pixels.opened(path) as image:
            return [str(path)], pixels.conform(
                image, recipe.imgsz, recipe.channels, recipe.crop, recipe.bicubic
            )[None]
    except pixels.UnreadableImage as error:
        raise UsageError(
            f"Cannot read {path}: {error}. This model takes images, such as PNG or JPEG."
        ) from None


def _rows(path: Path, recipe: Recipe, notes: Notes) -> tuple[list[str], Array]:
    """The places of the rows that get an answer, and all rows."""
    sheet = read_sheet(path, notes, [*recipe.file_columns, *(column.name for column in recipe.columns)])
    features = []
    for column, i in zip(recipe.columns, _positions(sheet, recipe)):
        if column.categories:
            features.append(read_categories(column.name, [(sheet, i)]))
            continue
        features.append(read_numbers(column.name, [(sheet, i)], notes))
        words = (cell for cell in sheet.columns[i] if not is_gap_among_numbers(cell))
        if np.isnan(features[-1].values).all() and (word := next(words, "")):
            raise UsageError(
                f"Column {quoted(column.name)} of {path} holds {quoted(word)} where the model takes numbers. "
                "Check the order of the columns."
            )
    count, first = len(sheet.lines), rows_needed_before(recipe)
    if count <= first:
        raise UsageError(
            f"{path} has {counted(count, 'row')}, fewer than the model's window. "
            f"Give at least {recipe.window} consecutive rows in one file."
        )
    if first:
        notes.add(f"No verdict before row {recipe.window}, where the first whole window ends", str(path))
    x = encode(features, recipe.columns, np.arange(count), notes)
    return [sheet.place(row) for row in range(first, count)], x


def _positions(sheet: Sheet, recipe: Recipe) -> list[int]:
    """Where in the file each of the model's columns is."""
    names = [column.name for column in recipe.columns]
    if sheet.has_header:
        missing = [name for name in names if column_key(name) not in sheet.positions]
        if not missing:
            return [sheet.positions[column_key(name)] for name in names]
        if not all(name.isdigit() for name in names):  # else the model was trained with no header
            raise UsageError(f"{sheet.path} lacks columns that the model takes: {some_quoted(missing)}.")
    # By position: the training file's columns, less the label, the ignored ones, or both.
    every = list(recipe.file_columns)
    layouts = [
        names,
        every,
        [name for name in every if name != recipe.label],
        [name for name in every if name == recipe.label or name in names],
    ]
    # Empty cells at the end of every row are missing values if that fits, and padding if not.
    for cells in [sheet.used] if sheet.has_header else [range(len(sheet.columns)), sheet.used]:
        readings = {
            tuple(cells[layout.index(n)] for n in names) for layout in layouts if len(layout) == len(cells)
        }
        if len(readings) > 1:
            raise UsageError(
                f"The {len(cells)} columns of {sheet.path} may lack either the label or the ignored columns. "
                f"Give all {len(every)} columns, with an empty label if need be, "
                f"or only the {len(names)} features."
            )
        if readings:
            return list(readings.pop())
    raise UsageError(
        f"{sheet.path} has {len(sheet.used)} columns. The model takes the {len(names)} features "
        f"{some_quoted(names)}, or all {len(every)} columns of its training data."
    )
