"""The program's entry: exit codes, and errors as one line."""

from __future__ import annotations

import os
import signal
import sys
from types import FrameType
from typing import NoReturn

from gossipfl.errors import GossipError, UsageError


def main() -> None:
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        _run()
    except KeyboardInterrupt:
        print("gossipfl: Interrupted. The same command resumes a run.", file=sys.stderr)
        sys.exit(1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        sys.exit(1)


def _run() -> None:
    # Imported here, so that Ctrl-C during the seconds that this takes on a small board is caught too.
    import click

    from gossipfl.cli.commands import cli
    from gossipfl.observe.logs import printable

    def fail(message: str, code: int) -> NoReturn:
        click.echo(f"gossipfl: {printable(message)}", err=True)
        sys.exit(code)

    try:
        cli(args=sys.argv[1:] or ["--help"], prog_name="gossipfl", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        fail(error.format_message(), 2)
    except GossipError as error:
        fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except click.Abort:
        raise KeyboardInterrupt from None


def _interrupt(_signal: int, _frame: FrameType | None) -> None:
    raise KeyboardInterrupt
