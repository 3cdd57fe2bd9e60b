"""Printing and tables. Control characters in the names of peers and files are escaped."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Iterable, Sequence, Tuple, Union

import click

from gossipfl.observe.logs import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

Row = Sequence[Union[str, Tuple[str, str]]]  # each cell's text, perhaps with its style
_PIPE_COLUMNS = 400  # so that a row is one line for grep


def say(line: str) -> None:
    click.echo(printable(line))


def warn(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(f"gossipfl: {printable(line)}", err=True)


def console() -> Console:
    from rich.console import Console

    return Console(width=None if sys.stdout.isatty() else _PIPE_COLUMNS, highlight=False)


def table(titles: Sequence[str], rows: Sequence[Row], numeric: range, optional: Sequence[str] = ()) -> Table:
    """`numeric` columns are right-aligned. Empty columns are dropped, and `optional` ones if rows wrap."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    styled = [[cell if isinstance(cell, tuple) else (cell, "") for cell in row] for row in rows]
    columns = {
        title: [Text(printable(text), style) for text, style in cells]
        for title, cells in zip(titles, zip(*styled))
        if any(text for text, _ in cells)
    }
    widths = {title: max(len(title), *(cell.cell_len for cell in cells)) for title, cells in columns.items()}
    for title in optional:
        if sum(widths[each] + 2 for each in columns) - 2 > console().width:
            columns.pop(title, None)
    made = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
    for title in columns:
        made.add_column(
            Text(title), justify="right" if titles.index(title) in numeric else "left", overflow="fold"
        )
    for row in zip(*columns.values()):
        made.add_row(*row)
    return made
