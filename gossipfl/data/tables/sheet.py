"""One table file as columns of text: where its header is, and which rows are data."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Collection, Sequence

from gossipfl.data.names import column_key, quoted, tidy
from gossipfl.data.notes import Notes
from gossipfl.data.recipe import MAX_COLUMNS
from gossipfl.data.tables.cells import decimal_marks, is_gap_among_numbers, is_number, read_number
from gossipfl.data.tables.delimited import SAMPLED_ROWS, read_text, split_rows
from gossipfl.errors import UsageError

MAX_TITLE_ROWS = 50
MAX_RAGGED_SHARE = 0.2  # past this, the rows that fit are no more likely to be right than the others
USUAL_LABELS = ("class", "label", "target")
_TOTALS = ("total", "totals", "grand total", "sum")
Rows = Sequence[Sequence[str]]


class NoRows(UsageError):
    """Fatal for a lone file, and not for one of many."""


@dataclass(frozen=True)
class Sheet:
    """The data rows of one table file, as columns of text."""

    path: Path
    has_header: bool
    names: tuple[str, ...]  # a column with no name is called by its 1-based position
    columns: Sequence[Sequence[str]]
    used: tuple[int, ...]  # the columns that are neither padding nor pandas's index
    lines: Sequence[int]
    size: int  # in characters
    open_ended: bool  # no line end follows its last row, which may so be cut short

    @cached_property
    def positions(self) -> dict[str, int]:
        return {column_key(self.names[i]): i for i in self.used}

    @cached_property
    def decimal_marks(self) -> set[str]:
        """Those proved anywhere in the first rows, for a column that proves none itself."""
        return decimal_marks(map(read_number, {c for column in self.columns for c in column[:SAMPLED_ROWS]}))

    def place(self, row: int) -> str:
        return f"{self.path}:{self.lines[row]}"


def read_sheet(path: Path, notes: Notes, known_names: Collection[str] = ()) -> Sheet:
    """`known_names` settle which row is the header where the cells alone do not."""
    text = read_text(path, notes)
    rows, lines = split_rows(path, text, notes)
    if not rows:
        raise NoRows(f"{path} is empty.")
    widths = Counter(len(row) for row in rows[:SAMPLED_ROWS])
    width = max(widths, key=lambda cells: (widths[cells], cells))
    if width > MAX_COLUMNS:
        raise UsageError(f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    known = {column_key(name) for name in (*known_names, *USUAL_LABELS) if name and not is_number(name)}
    at, start = _find_header([[c.strip() for c in row] for row in rows[:SAMPLED_ROWS]], width, known)
    notes.add("Skipped title rows", *(f"{path}:{lines[i]}" for i in range(start) if i != at))
    header = () if at is None else rows[at]
    if len(header) == width - 1 > 0 and _have_row_names([row for row in rows[start:] if len(row) == width]):
        header = ("", *header)
    unnamed = 0 < len(header) < width and any(
        "".join(row[len(header) : width]).strip() for row in rows[start:]
    )
    if unnamed or "".join(header[width:]).strip():
        raise UsageError(
            f"{path}:{lines[at or 0]} names {len(header)} columns, but most rows have {width} cells. "
            "Name every column, and quote cells that hold the separator."
        )
    rows, lines = _data_rows(path, rows[start:], lines[start:], header, width, notes)
    if not rows:
        raise NoRows(f"{path} has no rows of data.")
    cells = tuple(chain.from_iterable(rows))  # zip(*rows) would make an iterator for each row
    columns = [cells[i::width] for i in range(width)]
    given = [tidy(cell) for cell in [*header, *[""] * width][:width]]
    given[0] = re.sub(r"^# +", "", given[0])  # numpy.savetxt writes its header as a comment
    used = _used_columns(given, columns, bool(header))
    if header and _is_index(given, columns):
        notes.add("Left out an unnamed index column", str(path))
    names = tuple(name or str(i + 1) for i, name in enumerate(given))
    for key, count in Counter(column_key(names[i]) for i in used).items():
        if count > 1:
            raise UsageError(f"The header of {path} has {quoted(key)} twice. Rename one.")
    return Sheet(path, bool(header), names, columns, used, lines, len(text), text[-1] not in "\r\n")


def _have_row_names(rows: Rows) -> bool:
    """R writes them with no heading: rising whole numbers, or words that never recur."""
    names = [row[0].strip() for row in rows]
    if len(set(names)) < max(len(names), 3) or not any(row[-1].strip() for row in rows):
        return False
    if all(re.fullmatch("[0-9]{1,18}", name) for name in names):
        return names == sorted(names, key=int)
    return not any(map(is_number, names[:SAMPLED_ROWS]))


def _fits(row: Sequence[str], width: int) -> bool:
    return len(row) >= width and not "".join(row[width:]).strip()


def _find_header(rows: Rows, width: int, known: Collection[str]) -> tuple[int | None, int]:
    """The header's row, if any, and the first row of data. A header has words where the data has numbers."""
    fitting = [row for row in rows if _fits(row, width)]
    body = [row for row in rows[len(rows) // 2 :] if _fits(row, width)] or fitting
    cells = [[row[i] for row in body[:25] if not is_gap_among_numbers(row[i])] for i in range(width)]
    numeric = [i for i in range(width) if 2 * sum(map(is_number, cells[i])) > len(cells[i])]
    wide = min(max(2, sum(map(bool, cells)) // 2 + 1), width)  # fewer cells than this make a title

    def is_data(row: Sequence[str]) -> bool:
        if not _fits(row, width):
            return False
        filled = [row[i] for i in numeric if not is_gap_among_numbers(row[i])]
        return 2 * sum(map(is_number, filled)) >= len(filled) if filled else sum(map(bool, row)) >= wide

    def naming(at: int) -> int:
        """How many of the row's cells are known names that, unlike values, do not recur below."""
        named = [(i, cell) for i, cell in enumerate(rows[at]) if column_key(cell) in known]
        below = [row for row in rows[at + 1 :] if row != rows[at]]
        return sum(not any(cell in row[i : i + 1] for row in below) for i, cell in named)

    def may_be_header(at: int) -> bool:
        row = rows[at]
        if 2 * len(row) <= width:
            return False
        # A capture that began in the middle of a line starts with a short row of numbers.
        return bool(naming(at)) or (len(row) >= width - 1 and 2 * sum(map(is_number, row)) <= len(row))

    top = range(min(len(rows), MAX_TITLE_ROWS))
    full = [at for at in top if sum(map(bool, rows[at])) >= wide]
    # "Rate,50" above the table is no more data than a title is.
    first = next((at for at in full if is_data(rows[at])), len(top))
    above = [at for at in full if at < first and may_be_header(at)]
    if first < len(top) and not any(map(naming, above)):
        unlike = not above and not numeric and _unlike_the_rest(rows[first], rows[first + 1 :])
        if (naming(first) and (not above or not numeric)) or unlike or _counts_columns(rows, first):
            return first, first + 1
    if not above:
        return None, next((at for at in top if is_data(rows[at])), 0)
    at = max(above, key=lambda at: (_fits(rows[at], width), naming(at), len(set(rows[at]) - {""})))
    # A second row of words, such as units, is not data.
    start = max(at + 1, *(i + 1 for i in above))
    # Nor are dashes for columns that have no unit, which would pass for gaps.
    dashes = numeric and start + 1 < len(rows) and not "".join(rows[start]).strip("-\u2013\u2014")
    return at, start + bool(dashes)


def _unlike_the_rest(row: Sequence[str], below: Rows) -> bool:
    """In a table of words alone, values recur in their columns and names do not."""
    columns = list(zip(*(other for other in below if len(other) >= len(row) and other != row)))
    repeating = [(cell, column) for cell, column in zip(row, columns) if 2 * len(set(column)) <= len(column)]
    return bool(repeating) and not any(cell in column for cell, column in repeating)


def _counts_columns(rows: Rows, at: int) -> bool:
    """pandas names unnamed columns 0, 1, 2..."""
    row = list(rows[at][1:] if not rows[at][0] else rows[at])
    return len(row) > 3 and len(rows) > at + 1 and row == [str(i) for i in range(len(row))]


def _data_rows(
    path: Path,
    rows: list[tuple[str, ...]],
    lines: list[int],
    header: tuple[str, ...],
    width: int,
    notes: Notes,
) -> tuple[list[tuple[str, ...]], list[int]]:
    kept, kept_lines, ragged = [], [], []
    for row, line in zip(rows, lines):
        if row == header:
            notes.add("Skipped repeated headers", f"{path}:{line}")
        elif len(row) == width or _fits(row, width):
            kept.append(row[:width] if len(row) > width else row)
            kept_lines.append(line)
        elif row[0].startswith(("#", "```")):
            notes.add("Skipped comments", f"{path}:{line}")
        else:
            ragged.append((line, len(row)))
    if len(ragged) > max(1, MAX_RAGGED_SHARE * len(rows)):
        raise UsageError(
            f"{path}:{ragged[0][0]} has {ragged[0][1]} cells where most rows have {width}, "
            f"and {len(ragged):,} "
            "rows are uneven. Give every row the same cells, and quote those that hold the separator."
        )
    notes.add("Skipped rows with too few or too many cells", *(f"{path}:{line}" for line, _ in ragged))
    if len(kept) > 2 and column_key(kept[-1][0]) in _TOTALS and all(r[0] != kept[-1][0] for r in kept[:-1]):
        notes.add("Skipped a row of totals", f"{path}:{kept_lines.pop()}")
        kept.pop()
    return kept, kept_lines


def _is_index(names: Sequence[str], columns: Rows) -> bool:
    unnamed = not names[0] or names[0].startswith("Unnamed: ")
    return unnamed and any(columns[0]) and (len(set(columns[0])) == len(columns[0]) or columns[0][0] == "0")


def _used_columns(names: Sequence[str], columns: Rows, has_header: bool) -> tuple[int, ...]:
    filled = [i for i, column in enumerate(columns) if names[i] or any(cell.strip() for cell in column)]
    if not has_header:  # an empty column among others may be a sensor that was off for this file
        return tuple(range(filled[-1] + 1))
    return tuple(i for i in filled if i or not _is_index(names, columns))
