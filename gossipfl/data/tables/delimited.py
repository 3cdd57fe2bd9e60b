"""A text file as rows of cells, whatever its encoding, line ends and separator."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Iterator

from gossipfl.data.files import read_bytes
from gossipfl.data.notes import Notes
from gossipfl.data.tables.cells import is_number
from gossipfl.errors import UsageError
from gossipfl.store.files import decode_text

MAX_TABLE_BYTES = 128 * 2**20  # of text in all files: cells take about ten times that while they are read
MAX_LINES = 5_000_000  # in all files: a row takes some 200 bytes, however short it is
MAX_LINE_CHARS = 2**20
SAMPLED_ROWS = 200  # that decide the separator and the header
_SAMPLED_CELLS = 100
_SEPARATORS = "\t;|,"  # a tie goes to the first, since commas also occur inside numbers
_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"PAR1": "a Parquet file",
    b"\x93NUMPY": "a NumPy file",
    **{bytes([0x80, protocol]): "a pickle, which gossipfl never loads" for protocol in range(2, 6)},
}


def read_text(path: Path, notes: Notes) -> str:
    data = read_bytes(path, MAX_TABLE_BYTES + 1)
    check_size(path, len(data), 0)
    for magic, kind in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise UsageError(f"{path} is {kind}. Save or unpack it as CSV.")
    warning = "Read text that is not UTF-8 as Windows-1252; if names look wrong, save it as UTF-8"
    text = decode_text(data, path, lambda: notes.add(warning, path.name))
    # A logger that loses power leaves zeros at the end, and joined files keep their byte-order marks.
    text = text.rstrip("\0\x1a").replace("\ufeff", "")
    if len(re.findall("[\0-\x08\x0e-\x1a]", text[:4096])) > len(text[:4096]) // 50:
        raise UsageError(f"{path} is not a text file. Tables must be saved as CSV.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{path}:{line} holds a zero byte, so the file is damaged there. Remove that line.")
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        raise UsageError(f"{path} is JSON. Save it as CSV.")
    check_size(path, 0, max(text.count("\n"), text.count("\r")))
    start = 0
    while len(text) - start > MAX_LINE_CHARS:
        start = max(text.rfind(end, start, start + MAX_LINE_CHARS + 1) for end in "\r\n") + 1
        if not start:
            raise UsageError(f"{path} has a line of over {MAX_LINE_CHARS:,} characters. Is it a table?")
    return text


def check_size(path: Path, size: int, lines: int) -> None:
    if size > MAX_TABLE_BYTES or lines > MAX_LINES:
        limit = f"{MAX_LINES:,} lines" if lines > MAX_LINES else f"{MAX_TABLE_BYTES // 2**20} MiB"
        raise UsageError(f"{path} is over the limit of {limit} for tables. Use less of it, or a task file.")


def split_rows(path: Path, text: str, notes: Notes) -> tuple[list[tuple[str, ...]], list[int]]:
    """The rows that hold anything, and the line on which each starts.

    As tuples, which the garbage collector stops tracking. It would walk through lists again and again.
    """
    if stated := re.match(r'"?sep=(.)"?[^\w\r\n]*(?=[\r\n])', text, re.IGNORECASE):  # Excel's convention
        separator, text = stated[1], text[stated.end() :]
    else:
        separator = _separator(text[: 2**20])
    rows, lines = [], []
    line = 1
    row: list[str] = []
    try:
        # The added empty line comes out as an empty row, unless an open quote swallows it.
        for row, end in _records(text + "\n\n", separator):
            if "".join(row).strip():
                rows.append(tuple(row))
                lines.append(line)
            if end > line:
                notes.add("These rows run over several lines; check for stray quotes", f"{path}:{line}")
            start, line = line, end + 1
    except csv.Error:
        raise UsageError(f"{path}:{line} has a huge cell, or a quote that is never closed.") from None
    if row:
        raise UsageError(f"{path}:{start} has a quote that is never closed. Close or remove it.")
    return rows, lines


def _records(text: str, separator: str) -> Iterator[tuple[list[str], int]]:
    lines: Iterator[str] = io.StringIO(text, newline=None)
    if separator == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ((row, reader.line_num) for row in reader)


def _separator(text: str) -> str:
    """The one that cuts the most rows into the same number of cells, and then gives the most numbers."""
    scores = {separator: _score(text, separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    return " " if _score(text, " ")[0] > 2 * scores[best][0] else best


def _score(text: str, separator: str) -> tuple[int, int]:
    widths: Counter[int] = Counter()
    last: list[str] = []
    with suppress(csv.Error):  # reported when the whole file is read
        for row, _ in islice(_records(text, separator), SAMPLED_ROWS):
            if len(row) > 1:
                widths[len(row)] += 1
                last = row
    return max(widths.values(), default=0), sum(map(is_number, last[:_SAMPLED_CELLS]))
