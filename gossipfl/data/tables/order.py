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
    "datum",
    "elapsed",
    "epoch",
    "millis",
    "t",
    "time",
    "timestamp",
    "ts",
    "uptime",
    "zeit",
}
# These name a clock only on their own or beside a clock's word: latency_ms is a measurement.
_CLOCK_UNITS = {"ms", "msec", "ns", "sec", "seconds", "secs", "unix", "us", "utc"}
_ID_WORDS = {"id", "idx", "index", "row", "seq", "serial", "udi", "uid"}
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DD, _MM = "(0[1-9]|[12][0-9]|3[01])", "(0[1-9]|1[0-2])"
_DAY = (
    r"(19|20)\d\d[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](19|20)\d\d|\d\d?/\d\d?/\d\d"
    rf"|({_DD}[-.]{_MM}|{_MM}-{_DD})[-.]\d\d|\d\d-{_MM}-{_DD}|(19|20)\d\d[-/]{_MM}"
    rf"|(\w{{3}},? )?(\d\d?\.?[- ]{_MONTH}[- ,]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})"
)
_SHORT_DAY = r"\d\d?[-.]\d\d?[-.]\d\d"  # 5.1.24 may be a version, unless a time or the column's name tells
_TIME = r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(z|utc|[a-z]{2,3}t|[-+]\d\d:?\d*)?"
_PACKED = rf"(19|20)\d\d{_MM}{_DD}[-t_ ](\d{{4}}(\d\d([.,_]\d+)?)?z?|{_TIME})"
_DATE = re.compile(rf"{_DAY}|(({_DAY}|{_SHORT_DAY})[t _,]+)?{_TIME}|{_PACKED}", re.IGNORECASE)
_NAMED_DATE = re.compile(rf"{_DATE.pattern}|{_SHORT_DAY}", re.IGNORECASE)
_MIN_RUN_ROWS = 5  # on average, for a column to be constant in runs
_UNEXPLAINED = 0.1  # of the label's variance, at most, for a column to fix it
_SAMPLED_CELLS = 200
_MOSTLY = 0.95
_BLOCKS, _MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 50, 10, 2000
_WINDOWS_PER_BLOCK = 4


class Giveaway(Enum):
    """How sure it is that a column says when or where a row was recorded, and not what."""

    DATE = "date"
    CLOCK = "clock"
    ID = "id"
    SUSPECT = "suspect"  # by its name or by its values, but not by both


def holds_dates(name: str, pieces: Pieces) -> bool:
    """Dates that are text. Those that are numbers stay so, as an older model may take them."""
    date = _NAMED_DATE if _words(name) & _CLOCK_WORDS else _DATE
    filled = (cell.strip() for sheet, i in pieces for cell in sheet.columns[i] if not is_gap(cell))
    cells = list(islice(filled, _SAMPLED_CELLS))
    return sum(len(cell) < 64 and bool(date.fullmatch(cell)) for cell in cells) > _MOSTLY * len(cells)


def count_distinct(values: Array) -> int:
    """Not counting NaN. By sorting, as `np.unique` hashes, which is many times slower on a long column."""
    known = np.sort(values[~np.isnan(values)])
    return int(np.count_nonzero(known[1:] != known[:-1])) + bool(len(known))


def giveaway(feature: Feature, files: Array, labels: Array) -> Giveaway | None:
    values = feature.values
    if feature.column.categories:
        return None
    if _are_packed_dates(values):
        return Giveaway.DATE
    if (distinct := count_distinct(values)) < MIN_ROWS_TO_JUDGE:
        return None
    words = _words(feature.column.name)
    steps = np.diff(values)[_alike(files, labels)]
    steps = steps[np.nan_to_num(steps) != 0]
    rises, falls = (
        len(steps) >= MIN_ROWS_TO_JUDGE - 1 and bool(way.mean() > _MOSTLY) for way in (steps > 0, steps < 0)
    )
    # Logs may have the newest row first, but so does a table sorted by lap_time, and a cooling T falls too.
    only_a_clock = bool(words - {"t"}) and words <= _CLOCK_WORDS | _CLOCK_UNITS
    if (words & _CLOCK_WORDS and rises) or (only_a_clock and (rises or falls)):
        return Giveaway.CLOCK
    if words & _ID_WORDS and (rises or (distinct == len(values) and not np.any(values % 1))):
        return Giveaway.ID
    return Giveaway.SUSPECT if rises or falls or words & (_CLOCK_WORDS | _ID_WORDS) - {"t"} else None


def fixes_label(feature: Feature, labels: Array) -> bool:
    """Whether the column is constant in long runs, as a session's name is, and its value tells the label.

    `labels` are the indices of classes, or a regression's targets as floats.
    """
    values = np.nan_to_num(feature.values, nan=np.inf)
    runs = 1 + int(np.count_nonzero(values[1:] != values[:-1]))
    if len(values) < max(MIN_ROWS_TO_JUDGE, _MIN_RUN_ROWS * runs) or labels.min() == labels.max():
        return False
    groups = np.unique(values, return_inverse=True)[1]
    return _spread(labels, groups) < _UNEXPLAINED * _spread(labels, np.zeros_like(groups))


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


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _are_packed_dates(values: Array) -> bool:
    """Whole numbers such as 20240105, perhaps followed by the hour, the minute and the second."""
    known = values[~np.isnan(values)]
    if not len(known) or not 1e7 < known[0] < 1e14 or np.any(known % 1):
        return False
    days = known // 100 ** (int(np.log10(known[0])) // 2 - 3)
    parts = ((days // 10_000, 1900, 2099), (days // 100 % 100, 1, 12), (days % 100, 1, 31))
    return all(least <= part.min() and part.max() <= most for part, least, most in parts)


def _spread(labels: Array, groups: Array) -> float:
    """The squared error of guessing by group: for classes, the Gini impurity times the rows."""
    sizes = np.bincount(groups)
    if labels.dtype.kind == "f":
        return float(np.square(labels - (np.bincount(groups, labels) / sizes)[groups]).sum())
    pairs, counts = np.unique(labels * len(sizes) + groups, return_counts=True)
    return float(len(labels) - (counts**2 / sizes[pairs % len(sizes)]).sum())


def _alike(files: Array, labels: Array) -> Array:
    """For each row but the first, whether it has the file and the label of the one before."""
    return np.asarray((np.diff(files) == 0) & (np.diff(labels) == 0))
