"""The label column of a table: as classes, or as a regression's target."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

import numpy as np

from gossipfl.data.names import column_key, quoted, some_quoted
from gossipfl.data.notes import Notes
from gossipfl.data.source import usual_spellings
from gossipfl.data.tables.cells import is_number, word
from gossipfl.data.tables.features import MIN_ROWS_TO_JUDGE, count_cells, read_numbers
from gossipfl.data.tables.order import count_distinct
from gossipfl.data.tables.sheet import USUAL_LABELS
from gossipfl.data.tables.table_files import TableFiles
from gossipfl.errors import UsageError
from gossipfl.weights.tensor_bytes import Array

MAX_ODD_CLASSES = 20  # more fractions than this, or more labels that hardly repeat, are measurements
_LOPSIDED = 0.95  # of all rows, in one class


def read_targets(path: Path, files: TableFiles, notes: Notes) -> Array:
    """One per row, with NaN where a row has none."""
    found, name = Notes(), quoted(files.label)
    values = read_numbers(files.label, files.pieces(files.label), found).values
    known = values[~np.isnan(values)]
    # Counting the filled cells is slow, and needless where most rows have a number.
    cells = count_cells(files.pieces(files.label)) if 2 * len(known) <= len(values) else Counter()
    if 2 * len(known) <= sum(count for cell, count in cells.items() if word(cell)):
        raise UsageError(
            f"--task regress needs numbers, and column {name} of {path} has too few. "
            "Name the target with --label, or leave --task out to classify."
        )
    notes.merge(found)
    if len(known) < len(values):
        notes.add("Skipped rows with no target", f"{len(values) - len(known):,} in column {name}")
    if len(known) >= MIN_ROWS_TO_JUDGE and count_distinct(known) <= MAX_ODD_CLASSES / 2:
        notes.add("The target has very few values; if it is a class, leave --task out or pass --label", name)
    return values


def read_labels(path: Path, files: TableFiles, notes: Notes) -> list[str]:
    """One per row, with "" where a row has none."""
    pieces = files.pieces(files.label)
    cells = count_cells(pieces)
    words = {cell: word(cell) for cell in cells}
    counts: Counter[str] = Counter()
    for cell, count in cells.items():
        counts[words[cell]] += count
    del counts[""]
    _check_classes(path, files.label, counts, notes)
    _doubt_the_guess(files, counts, notes)
    usual = usual_spellings(sorted(counts, key=lambda name: (-counts[name], name)), notes)
    names = {cell: usual.get(text, "") for cell, text in words.items()}
    labels = []
    for sheet, i in pieces:
        found = [names[cell] for cell in sheet.columns[i]]
        notes.add(
            "Skipped rows with no label", *(sheet.place(row) for row, name in enumerate(found) if not name)
        )
        labels += found
    if len(labels) >= MIN_ROWS_TO_JUDGE:
        lone = (quoted(name) for name, count in Counter(labels).items() if name and count == 1)
        notes.add("These classes have a single row; check for a typing error", *lone)
    return labels


def _check_classes(path: Path, name: str, counts: Counter[str], notes: Notes) -> None:
    if not counts:
        raise UsageError(
            f"The label column {quoted(name)} of {path} is empty. Name the right one with --label."
        )
    rows = sum(counts.values())
    fractions = sum(is_number(label) and bool(re.search("[.,]", label)) for label in counts)
    hardly_repeat = 2 * len(counts) > rows
    if fractions > MAX_ODD_CLASSES or (hardly_repeat and (fractions > 2 or len(counts) > MAX_ODD_CLASSES)):
        raise UsageError(
            f"The label column {quoted(name)} of {path} looks continuous or like an id, with {len(counts):,} "
            f"different values in {rows:,} rows, such as {some_quoted(list(counts)[:3])}. "
            "Name the column of classes with --label, or predict a number with --task regress."
        )
    if fractions:
        notes.add("The labels include fractions; if this is the wrong column, pass --label", quoted(name))


def _doubt_the_guess(files: TableFiles, counts: Counter[str], notes: Notes) -> None:
    """A last column that is nearly all one value may be a rare flag beside the real label."""
    rows, name = sum(counts.values()), quoted(files.label)
    lopsided = rows >= MIN_ROWS_TO_JUDGE and max(counts.values()) >= _LOPSIDED * rows
    if not (files.label_guessed and lopsided) or column_key(files.label) in USUAL_LABELS:
        return
    sizes = {
        each: len({cell for sheet, i in files.pieces(each) for cell in sheet.columns[i]})
        for each in files.features
    }
    others = [quoted(each) for each, size in sizes.items() if 1 < size <= MAX_ODD_CLASSES]
    problem = f"The label was guessed to be {name}, and {max(counts.values()) / rows:.0%} of it is one value"
    notes.add(f"{problem}; if that is wrong, pass --label. Columns with few values", *others or [name])
