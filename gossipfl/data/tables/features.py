"""A column of text as numbers or as categories, and such columns as the matrix that a recipe asks for."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Iterable, Sequence, Tuple

import numpy as np

from gossipfl.data.names import fold, quoted, union_classes
from gossipfl.data.notes import Notes
from gossipfl.data.recipe import MAX_CATEGORIES, Column
from gossipfl.data.summary import MAX_VALUE
from gossipfl.data.tables.cells import Number, decimal_marks, is_gap_among_numbers, read_number, word
from gossipfl.data.tables.sheet import Sheet
from gossipfl.errors import UsageError
from gossipfl.weights.tensor_bytes import Array

MAX_STRAY_SHARE = 0.05  # of a numeric column's cells may be words, which are read as empty
MAX_CODES = 12  # so few different numbers and words together are codes, as in 2, 3, 4, "5more"
MIN_ROWS_TO_JUDGE = 20
MAX_MATRIX_BYTES = 2**30
Pieces = Sequence[Tuple[Sheet, int]]  # one column of a table: its position in each file


@dataclass(frozen=True)
class Feature:
    """One input column with its parsed values."""

    column: Column
    values: Array  # float64 with NaN for gaps; for categories, indices with -1 for gaps


def count_cells(pieces: Pieces) -> Counter[str]:
    return Counter(chain.from_iterable(sheet.columns[i] for sheet, i in pieces))


def read_feature(name: str, pieces: Pieces, notes: Notes) -> Feature:
    """Decides from the cells whether the column holds numbers or categories."""
    plain = [_plain_numbers(sheet.columns[i]) for sheet, i in pieces]
    if all(values is not None for values in plain):
        return read_numbers(name, pieces, notes, plain)
    counts = count_cells(pieces)
    numbers = {cell: read_number(cell) for cell in counts if not is_gap_among_numbers(cell)}
    unit = _usual_unit(numbers.values())
    words = [cell for cell, number in numbers.items() if not number or number.unit not in ("", unit)]
    filled, strays = sum(counts[cell] for cell in numbers), sum(counts[cell] for cell in words)
    if 2 * strays <= filled:
        if strays <= max(1, MAX_STRAY_SHARE * filled):
            return read_numbers(name, pieces, notes, plain)
        if len(numbers) > MAX_CODES or 3 * len(numbers) > filled:
            sheet, i = next((sheet, i) for sheet, i in pieces if words[0] in sheet.columns[i])
            raise UsageError(
                f"Column {quoted(name)} mixes numbers with {strays:,} words, such as {quoted(words[0])} at "
                f"{sheet.place(sheet.columns[i].index(words[0]))}. Empty those cells, "
                f"or pass --ignore {quoted(name)}."
            )
    if strays < filled:
        notes.add("Read columns that mix numbers and words as categories", quoted(name))
    feature = read_categories(name, pieces)
    if (found := feature.column.width) > MAX_CATEGORIES:
        raise UsageError(
            f"Column {quoted(name)} of {pieces[0][0].path} has {found:,} different texts, "
            f"such as {quoted(words[0])}, and the limit is {MAX_CATEGORIES} categories. "
            f"If it is an id or a date, pass --ignore {quoted(name)}."
        )
    if filled >= MIN_ROWS_TO_JUDGE and 2 * found > filled:
        notes.add("These columns look like ids, which teach nothing; consider --ignore", quoted(name))
    return feature


def read_categories(name: str, pieces: Pieces) -> Feature:
    cells = [cell for sheet, i in pieces for cell in sheet.columns[i]]
    words = {cell: fold(word(cell)) for cell in set(cells)}
    categories = union_classes([[text for text in words.values() if text]])
    position = {category: i for i, category in enumerate(categories)}
    values = np.array([position.get(words[cell], -1) for cell in cells], np.int64)
    return Feature(Column(name, categories), values if categories else np.full(len(cells), np.nan))


def read_dates(name: str, pieces: Pieces) -> Feature:
    """As categories, which an older model may take. More than any model can take are not worth parsing."""
    if len(count_cells(pieces)) <= MAX_CATEGORIES:
        return read_categories(name, pieces)
    return Feature(Column(name), np.full(sum(len(sheet.lines) for sheet, _ in pieces), np.nan))


def read_numbers(name: str, pieces: Pieces, notes: Notes, plain: Sequence[Array | None] = ()) -> Feature:
    """`plain` holds what `_plain_numbers` gave for each piece, if the caller has that already."""
    parts = []
    for (sheet, i), values in zip(pieces, plain or [_plain_numbers(sheet.columns[i]) for sheet, i in pieces]):
        # Without a fraction that proves otherwise, 1.234 may be a thousand and more.
        if values is None or (_may_be_thousands(sheet.columns[i]) and sheet.decimal_marks == {","}):
            values = _written_numbers(name, sheet, i, notes)
        with np.errstate(invalid="ignore"):  # NumPy 1.17 warns of each comparison with NaN
            huge = np.flatnonzero(np.abs(values) > MAX_VALUE)
        notes.add("Read infinite or huge numbers as empty cells", *map(sheet.place, huge.tolist()))
        values[huge] = np.nan
        parts.append(values)
    return Feature(Column(name), np.concatenate(parts))


def _plain_numbers(cells: Sequence[str]) -> Array | None:
    """The fast path, for cells that Python itself can read."""
    try:
        values = np.fromiter((float(cell or "nan") for cell in cells), np.float64, len(cells))
    except ValueError:
        return None
    return None if "_" in "".join(cells) else values  # float() reads the code 1_2 as twelve


def _may_be_thousands(cells: Sequence[str]) -> bool:
    dotted = (cell.strip() for cell in cells if "." in cell)
    first = next(dotted, "")
    return first[-4:-3] == "." and all(cell[-4:-3] == "." for cell in dotted)


def _written_numbers(name: str, sheet: Sheet, index: int, notes: Notes) -> Array:
    cells = sheet.columns[index]
    numbers = {cell: read_number(cell) for cell in dict.fromkeys(cells) if not is_gap_among_numbers(cell)}
    if unit := _usual_unit(numbers.values()):
        notes.add("Read numbers without their unit", f"{quoted(unit)} in column {quoted(name)}")
    marks = decimal_marks(numbers.values()) or sheet.decimal_marks
    values, words = {}, set()
    for cell, number in numbers.items():
        if number is None or number.unit not in ("", unit):
            words.add(cell)
        elif number.point is None or number.comma is None or number.point == number.comma:
            values[cell] = number.comma if number.point is None else number.point
        elif len(marks) == 1 or (not marks and "." in cell):
            values[cell] = number.comma if marks == {","} else number.point
        else:
            raise UsageError(
                f"{quoted(cell)} at {sheet.place(cells.index(cell))} may mean {number.point:g} or "
                f"{number.comma:g}. Save the file with decimal points and no thousands separators."
            )
    strays = (f"{quoted(cell)} at {sheet.place(row)}" for row, cell in enumerate(cells) if cell in words)
    notes.add("Read words among numbers as empty cells", *strays)
    return np.array([values.get(cell, math.nan) for cell in cells], np.float64)


def _usual_unit(numbers: Iterable[Number | None]) -> str:
    """The unit that most cells carry, if no cell has another: "1st" and "2nd" are words."""
    units = [number.unit if number else "" for number in numbers]
    named = [unit for unit in units if unit]
    return named[0] if len(set(named)) == 1 and 2 * len(named) > len(units) else ""


def check_kind(feature: Feature, column: Column) -> None:
    """Raises UsageError for words where the model takes numbers, and the reverse."""
    words = bool(feature.column.categories)
    if words != bool(column.categories) and (words or not np.isnan(feature.values).all()):
        here, there = ("words", "numbers") if words else ("numbers", "words")
        raise UsageError(
            f"Column {quoted(column.name)} holds {here} here, and the model takes {there} there. "
            "Write it the same way on every node."
        )


def encode(features: Sequence[Feature], columns: Sequence[Column], rows: Array, notes: Notes) -> Array:
    """Unscaled float32, with NaN for an empty number and all zeros for an empty or unknown category."""
    width = sum(column.width for column in columns)
    if 4 * len(rows) * width > MAX_MATRIX_BYTES:
        raise UsageError(
            f"{len(rows):,} rows of {width:,} features are over the limit of {MAX_MATRIX_BYTES // 2**30} "
            "GiB. Use fewer rows, or --ignore text columns that have many categories."
        )
    x = np.zeros((len(rows), width), np.float32)
    start = 0
    for feature, column in zip(features, columns):
        values, ours = feature.values[rows], feature.column.categories
        if ours:
            position = {fold(category): i for i, category in enumerate(column.categories)}
            unknown = (
                f"{quoted(text)} in column {quoted(column.name)}" for text in ours if text not in position
            )
            notes.add("Read categories that the model does not know as empty cells", *unknown)
            hot = np.array([*(position.get(text, -1) for text in ours), -1])[values]
            x[np.flatnonzero(hot >= 0), start + hot[hot >= 0]] = 1
        elif not column.categories:
            x[:, start] = values
        start += column.width
    return x
