"""The files of one table: which belong to it, which are held out, and where each column is in each."""

from __future__ import annotations

import bisect
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Sequence

from gossipfl.data.files import SPLIT_NAMES, TRAIN_NAMES, suffix, validation_name
from gossipfl.data.names import column_key, quoted, some, some_quoted
from gossipfl.data.notes import Notes
from gossipfl.data.reading import Reading
from gossipfl.data.recipe import ANOMALY
from gossipfl.data.tables.cells import is_number
from gossipfl.data.tables.delimited import check_size
from gossipfl.data.tables.features import Pieces
from gossipfl.data.tables.sheet import USUAL_LABELS, NoRows, Sheet, read_sheet
from gossipfl.errors import UsageError

_SURE_SUFFIXES = (".csv", ".tsv")  # a fault in one of these is an error; any other file may be a stray
_POSSIBLE_SUFFIXES = ("", ".dat", ".data", ".log", ".psv", ".tab", ".test", ".txt")
_DOCUMENT = re.compile(r"(read_?me|licen[cs]e|copying|changelog|makefile)\b", re.IGNORECASE)


@dataclass(frozen=True)
class TableFiles:
    """The parsed files of one table, and the roles of their columns."""

    sheets: dict[str, Sheet]  # by relative name
    held_out: tuple[str, ...]  # the files that their names mark for validation
    file_columns: tuple[str, ...]
    label: str  # empty if the task needs none, and none was found
    features: tuple[str, ...]
    label_guessed: bool

    def pieces(self, name: str) -> Pieces:
        return [(sheet, sheet.positions[column_key(name)]) for sheet in self.sheets.values()]


def is_table_name(name: str) -> bool:
    ending = _table_suffix(name)
    if ending in _SURE_SUFFIXES:
        return True
    return (ending in _POSSIBLE_SUFFIXES or ending[1:].isdigit()) and not _DOCUMENT.match(Path(name).name)


def _table_suffix(name: str) -> str:
    return suffix(name[:-3] if suffix(name) == ".gz" else name)


def read_table_files(
    root: Path,
    train: Sequence[str],
    val: Sequence[str],
    label: str | None,
    ignore: Sequence[str],
    notes: Notes,
    reading: Reading,
) -> TableFiles:
    sheets, faults = _read_sheets(root, [*train, *val], [label or "", *ignore], notes, reading)
    if reading.watching:
        sheets = _without_cut_rows(sheets, notes)
    if not any(name in sheets for name in train):
        reasons = some([f"{name}: {faults.get(name, 'no whole row.')}" for name in train])
        raise UsageError(f"Found no table to train on in {root}. {reasons}")
    first = _usual_sheet([sheets[name] for name in train if name in sheets])
    sheets = {name: _with_header_of(first, sheet, notes) for name, sheet in sheets.items()}
    if len(first.used) < 2 and reading.task != ANOMALY:
        raise UsageError(
            f"{first.path} has only one column, and a table needs features and a label. "
            "Separate cells with commas, semicolons, tabs, bars or spaces."
        )
    ignored = {i for option in ignore for i in _find_columns(first, option)}
    at = first.used[-1] if label is None else _find_column(first, label, "--label")
    guessed = label is None and reading.task != ANOMALY
    if label is None and not guessed:  # a label that is there all the same must not become a feature
        at = next((first.positions[key] for key in USUAL_LABELS if key in first.positions), -1)
        at = -1 if at in ignored else at
    label = first.names[at] if at >= 0 else ""
    if at in ignored:
        raise UsageError(
            f"Column {quoted(first.names[at])} is both ignored and the label. Name another with --label."
        )
    features = tuple(first.names[i] for i in first.used if i != at and i not in ignored)
    if reading.scoring and reading.recipe:  # the others were ignored in training, and may be unreadable
        taken = {column_key(column.name) for column in reading.recipe.columns}
        features = tuple(name for name in features if column_key(name) in taken) or features
    if not features:
        raise UsageError(f"--ignore leaves {first.path} no column to learn from.")
    if guessed and column_key(label) not in USUAL_LABELS:
        notes.add(
            f"Took the last column, {quoted(first.names[at])}, as the label; consider --label",
            *(quoted(name) for name in features if column_key(name) in USUAL_LABELS),
        )
    for name, sheet in list(sheets.items()):
        missing = [n for n in (*features, label) if n and column_key(n) not in sheet.positions]
        if name in val and missing == [label] and sheet.has_header:
            notes.add("Left out validation files that have no label column", name)
            del sheets[name]
        elif missing or (not sheet.has_header and sheet.used != first.used):
            if _table_suffix(name) in _SURE_SUFFIXES:
                fault = (
                    f"lacks {some_quoted(missing)}" if sheet.has_header else f"has {len(sheet.used)} columns"
                )
                raise UsageError(f"{sheet.path} {fault}, unlike {first.path}. Fix it, or move it elsewhere.")
            notes.add("Skipped files whose columns differ from the rest", name)
            del sheets[name]
        elif guessed and sheet.positions[column_key(label)] != sheet.used[-1]:
            raise UsageError(
                f"{sheet.path} and {first.path} end in different columns. Name the label with --label."
            )
        else:
            extra = (
                quoted(sheet.names[i]) for key, i in sheet.positions.items() if key not in first.positions
            )
            notes.add("Left out columns that only some files have", *extra)
    held_out = tuple(name for name in val if name in sheets)
    return TableFiles(sheets, held_out, tuple(first.names[i] for i in first.used), label, features, guessed)


def named_split(files: Sequence[str], notes: Notes) -> tuple[list[str], list[str]]:
    """The training and validation files, if folders or names such as iris_train.csv mark them."""
    roles = {name: _role(name) for name in files}
    train = [name for name in files if roles[name] in TRAIN_NAMES]
    wanted = validation_name(set(roles.values()))
    # Without a validation file beside it, train.csv may as well sit beside bus.csv.
    if not train or not (wanted or "/" in train[0]):
        return list(files), []
    val = [name for name in files if wanted and roles[name] == wanted]
    notes.add(
        "Left out files that are neither for training nor validation", *sorted(set(files) - {*train, *val})
    )
    return train, val


def _role(name: str) -> str:
    *folders, file = name.lower().split("/")
    return next((word for word in (*folders, *re.findall("[a-z]+", file)) if word in SPLIT_NAMES), "")


def _read_sheets(
    root: Path, files: Sequence[str], known: Sequence[str], notes: Notes, reading: Reading
) -> tuple[dict[str, Sheet], dict[str, str]]:
    """Also why each other file is none."""
    sheets, faults = {}, {}
    size = lines = 0
    read = partial(_read_training_sheet, known=known)
    for name in files:
        try:
            # Cells take much memory, and only a watching node reads again.
            sheets[name], found = reading.cached(root / name, read) if reading.watching else read(root / name)
        except UsageError as error:
            if len(files) == 1 or (_table_suffix(name) in _SURE_SUFFIXES and not isinstance(error, NoRows)):
                raise
            faults[name] = str(error).replace(str(root / name), "it")
            notes.add("Skipped files that hold no table", f"{name} ({str(error).split('. ')[0].rstrip('.')})")
            continue
        notes.merge(found)
        size, lines = size + sheets[name].size, lines + len(sheets[name].lines)
        check_size(root, size, lines)
    return sheets, faults


def _read_training_sheet(path: Path, known: Sequence[str]) -> tuple[Sheet, Notes]:
    notes = Notes()
    sheet = read_sheet(path, notes, known)
    # To `predict` one row of words may be a sample. Here it is a header that a logger left with no rows.
    lone_row = not sheet.has_header and len(sheet.lines) == 1
    if lone_row and not any(is_number(cells[0]) for cells in sheet.columns):
        raise NoRows(f"{path} has no rows of data.")
    return sheet, notes


def _without_cut_rows(sheets: dict[str, Sheet], notes: Notes) -> dict[str, Sheet]:
    """A last row with no line end stays only if other rows end in the same cell, and none in a longer one."""
    if not any(sheet.open_ended for sheet in sheets.values()):
        return sheets
    endings = sorted({c for sheet in sheets.values() for c in sheet.columns[-1][: -sheet.open_ended or None]})
    kept = {}
    for name, sheet in sheets.items():
        cell = sheet.columns[-1][-1]
        at = bisect.bisect_left(endings, cell)
        if sheet.open_ended and [other for other in endings[at : at + 2] if other.startswith(cell)] != [cell]:
            notes.add("Skipped last rows that have no line end, and may be cut short", sheet.place(-1))
            sheet = replace(sheet, columns=[cells[:-1] for cells in sheet.columns], lines=sheet.lines[:-1])
        if sheet.lines:
            kept[name] = sheet
    return kept


def _usual_sheet(sheets: Sequence[Sheet]) -> Sheet:
    """The first file with the columns that most rows have, and with a header if any such file has one."""
    rows: Counter[frozenset[str]] = Counter()
    for sheet in sheets:
        rows[frozenset(sheet.positions)] += len(sheet.lines)
    usual = max(sheets, key=lambda sheet: (len(sheet.used) > 1, rows[frozenset(sheet.positions)]))
    if usual.has_header:
        return usual
    return next((sheet for sheet in sheets if sheet.has_header and sheet.used == usual.used), usual)


def _with_header_of(first: Sheet, sheet: Sheet, notes: Notes) -> Sheet:
    # Cutting a big file into pieces leaves the header in the first one only.
    if sheet.has_header or not first.has_header or len(sheet.used) != first.used[-1] + 1:
        return sheet
    notes.add(f"Took files with no header to have the columns of {first.path.name}", str(sheet.path))
    return replace(sheet, has_header=True, names=first.names, used=first.used)


def _find_columns(sheet: Sheet, option: str) -> list[int]:
    names = [option] if column_key(option) in sheet.positions else option.split(",")
    return [_find_column(sheet, name, "--ignore") for name in names]


def _find_column(sheet: Sheet, name: str, flag: str) -> int:
    key = column_key(name)
    if key in sheet.positions:
        return sheet.positions[key]
    numbered = {str(i + 1): i for i in (sheet.used if flag == "--label" else range(len(sheet.names)))}
    if key in numbered:
        return numbered[key]
    choices = f"a number from 1 to {sheet.used[-1] + 1}"
    if sheet.has_header:
        choices = f"{some_quoted(sheet.names[i] for i in sheet.used)}, or {choices}"
    else:
        choices += ", as it has no header"
    raise UsageError(f"{sheet.path} has no column {quoted(name)} for {flag}. Use {choices}.")
