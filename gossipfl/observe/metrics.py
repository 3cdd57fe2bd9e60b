"""metrics.csv: a row of numbers every so often. A resumed run appends to it."""

from __future__ import annotations

import contextlib
import csv
import io
import os
from pathlib import Path
from typing import Iterable, List, Mapping, Sequence, Tuple

from gossipfl.observe.logs import printable
from gossipfl.store.files import write_atomically

MAX_EARLIER_BYTES = 2**16  # of earlier rounds' rows, on a node that watches
MAX_COLUMNS = 128  # over all of a run's restarts
COUNTS = ("seconds", "progress", "samples_trained", "peers", "exchanges", "bytes_sent")
COLUMNS = (*COUNTS, "loss", "val_loss", "accuracy", "macro_f1", "mAP50", "mAP50-95")
_MAX_LINE_CHARS = 2**16

Points = List[Tuple[float, float]]


def append_row(path: Path, counts: Mapping[str, float], metrics: Mapping[str, float] | None = None) -> None:
    """A new metric gets a column at the end. Raises OSError, leaving no part of the row."""
    row = {**{_heading(name): value for name, value in (metrics or {}).items()}, **counts}
    columns = _columns_with(path, row)
    size = path.stat().st_size
    try:
        with path.open("ab+") as file:
            file.seek(size - 1)
            torn = file.read(1) != b"\n"  # by a power cut
            file.write(b"\n" * torn + _line([_rounded(row[name]) if name in row else "" for name in columns]))
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise


def read_columns(path: Path) -> dict[str, Points]:
    """Each column against the seconds. What is not a number is passed over. Raises OSError."""
    columns: dict[str, Points] = {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = (line.replace("\0", "")[:_MAX_LINE_CHARS] for line in file)
        names = next(csv.reader([next(lines, "")]), [])[:MAX_COLUMNS]
        for line in lines:
            row = {name: _number(cell) for name, cell in zip(names, line.split(","))}
            seconds = row.pop("seconds", None)
            for name, value in row.items():
                if seconds is not None and seconds >= 0 and value is not None:
                    points = columns.setdefault(name, [])
                    while points and points[-1][0] > seconds:  # the run resumed from an earlier checkpoint
                        points.pop()
                    points.append((seconds, value))
    return columns


def thin_out(path: Path) -> None:
    """Drops every other row of the older ones until the file is within its limit. Raises OSError."""
    if path.stat().st_size <= MAX_EARLIER_BYTES:
        return
    header, *rows = path.read_bytes().splitlines(keepends=True)
    while sum(map(len, rows)) > 0.9 * MAX_EARLIER_BYTES:
        older = max(len(rows) // 2, 1)
        rows[:older] = rows[1:older:2]
    write_atomically(path, b"".join([header, *rows]))


def _heading(metric: str) -> str:
    """It must not pass for one of the counts, nor for a formula in a spreadsheet."""
    name = printable(metric).strip()
    return f"metric {name}" if name in COUNTS or name[:1] in "=+-@" else name


def _columns_with(path: Path, names: Iterable[str]) -> list[str]:
    """Those of the file, which is made or widened if it lacks one of the names."""
    with path.open("ab+") as file:
        file.seek(0)
        header = file.readline(_MAX_LINE_CHARS).decode("utf-8-sig", "replace").replace("\0", "").strip()
        old = next(csv.reader(header.splitlines()[:1]), [])
        columns = [*(old or COLUMNS), *(name for name in names if name not in (old or COLUMNS))][:MAX_COLUMNS]
        if len(columns) > len(old):
            padding = b"," * (len(columns) - len(old))
            write_atomically(path, [_line(columns), *(row.rstrip() + padding + b"\n" for row in file)])
    return columns


def _line(cells: Sequence[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue().encode(errors="replace")


def _rounded(value: float) -> float:
    return float(f"{value:.4g}") if 0 < abs(value) < 1e-3 else round(value, 6)


def _number(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        return None
    return round(value, 12) if abs(value) < 1e100 else None
