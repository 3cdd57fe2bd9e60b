"""What the order of a table's rows gives away: clocks, ids, and neighbours that are nearly equal."""

from __future__ import annotations

import re
from enum import Enum
from itertools import islice
from typing import Iterable, Sequence

import numpy as np

from gossipfl.data.split import HELD_OUT_ONE_IN
from gossipfl.data.tables.cells import is_gap
from gossipfl.data.tables.features import MIN_ROWS_TO_JUDGE, Feature, Pieces
from gossipfl.weights.tensor_bytes import Array

_CLOCK_WORDS = {
    "clock",
    "date",
    "datetime",
    "elapsed",
    "epoch",
    "millis",
    "t",
    "time",
    "timestamp",
    "ts",
    "uptime",
}
_ID_WORDS = {"id", "idx", "index", "row", "seq", "serial", "udi", "uid"}
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = (
    r"(19|20)\d\d[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](19|20)\d\d|\d\d?/\d\d?/\d\d"
    rf"|(\w{{3}},? )?(\d\d?[- ]{_MONTH}[- ,]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})"
)
_TIME = r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(z|utc|gmt|[-+]\d\d:?\d*)?"
_DATE = re.compile(rf"({_DAY})([t _,]+{_TIME})?|{_TIME}", re.IGNORECASE)
_SAMPLED_CELLS = 200
_MOSTLY = 0.95
_BLOCKS, _MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 50, 10, 2000
_WINDOWS_PER_BLOCK = 4


class Giveaway(Enum):
    """How sure it is that a column says when or where a row was recorded, and not what."""

    CLOCK = "clock"
    ID = "id"
    SUSPECT = "suspect"  # by its name or by its values, but not by both


def holds_dates(pieces: Pieces) -> bool:
    filled = (cell.strip() for sheet, i in pieces for cell in sheet.columns[i] if not is_gap(cell))
    cells = list(islice(filled, _SAMPLED_CELLS))
    return sum(len(cell) < 64 and bool(_DATE.fullmatch(cell)) for cell in cells) > _MOSTLY * len(cells)


def count_distinct(values: Array) -> int:
    """Not counting NaN. By sorting, as `np.unique` hashes, which is many times slower on a long column."""
    known = np.sort(values[~np.isnan(values)])
    return int(np.count_nonzero(known[1:] != known[:-1])) + bool(len(known))


def giveaway(feature: Feature, files: Array, labels: Array) -> Giveaway | None:
    values = feature.values
    if feature.column.categories or count_distinct(values) < MIN_ROWS_TO_JUDGE:
        return None
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", feature.column.name).lower()))
    steps = np.diff(values)[_alike(files, labels)]
    steps = steps[np.nan_to_num(steps) != 0]
    rises = len(steps) >= MIN_ROWS_TO_JUDGE - 1 and bool((steps > 0).mean() > _MOSTLY)
    if words & _CLOCK_WORDS and rises:
        return Giveaway.CLOCK
    if words & _ID_WORDS and (rises or (count_distinct(values) == len(values) and not np.any(values % 1))):
        return Giveaway.ID
    return Giveaway.SUSPECT if rises or words & (_CLOCK_WORDS | _ID_WORDS) - {"t"} else None


def is_recording(features: Iterable[Feature], files: Array, labels: Array) -> bool:
    """Whether, in half of the columns of numbers, a row is far more like the last than its class explains."""
    alike, smooth = _alike(files, labels), []
    for feature in features:
        known = ~np.isnan(feature.values)
        if not feature.column.categories and np.count_nonzero(known) >= _BLOCKS * 2:
            values = np.where(known, feature.values, feature.values[known].mean())
            values = values - (np.bincount(labels, values) / np.maximum(np.bincount(labels), 1))[labels]
            # Between independent rows, a step's square is twice the variance on average.
            smooth.append(bool(alike.any()) and np.mean(np.diff(values)[alike] ** 2) < values.var())
    return bool(smooth) and 2 * sum(smooth) >= len(smooth)


def blocks(rows_of: Sequence[Array], window: int) -> Array:
    """A mask over every tenth block of consecutive rows. Each file begins a block."""
    total = sum(map(len, rows_of))
    length = max(min(total // _BLOCKS, _MAX_BLOCK_ROWS), _MIN_BLOCK_ROWS, _WINDOWS_PER_BLOCK * window)
    length = min(length, max(total // HELD_OUT_ONE_IN, 1))
    numbers, first = np.zeros(total, np.int64), 0
    for rows in rows_of:
        numbers[rows] = first + np.arange(len(rows)) // length
        first += -(-len(rows) // length)
    return np.asarray(numbers % HELD_OUT_ONE_IN == HELD_OUT_ONE_IN // 2)


def _alike(files: Array, labels: Array) -> Array:
    """For each row but the first, whether it has the file and the label of the one before."""
    return np.asarray((np.diff(files) == 0) & (np.diff(labels) == 0))
