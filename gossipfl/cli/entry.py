"""The program's entry: exit codes, and errors as one line."""

from __future__ import annotations

import contextlib
import errno
import math
import signal
import sys
import time
from types import FrameType
from typing import NoReturn

from gossipfl.cli import streams
from gossipfl.errors import GossipError, StoppedError, UsageError

_DEBOUNCE_SECONDS = 1.0


def main() -> None:
    streams.reopen_closed()
    _interrupt_on_signals()
    try:
        run_command()
    except KeyboardInterrupt:
        _fail("Interrupted. The same command resumes a run.", 1)
    except BrokenPipeError:
        sys.exit(1)
    finally:
        streams.flush_or_discard(sys.stdout)
        streams.flush_or_discard(sys.stderr)


def run_command() -> None:
    """Runs the command in `sys.argv`. An expected error becomes one line and an exit code."""
    # Imported here, so that Ctrl-C during the seconds that this takes on a small board is caught too.
    import click

    from gossipfl.cli.commands import cli
    from gossipfl.observe.logs import printable

    try:
        cli(args=sys.argv[1:] or ["--help"], prog_name="gossipfl", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        _fail(printable(error.format_message()), 2)
    except StoppedError as error:
        _fail(str(error), 0)
    except GossipError as error:
        _fail(printable(str(error)), 2 if isinstance(error, UsageError) else 1)
    except click.Abort:
        raise KeyboardInterrupt from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EIO, errno.EMFILE):  # the machine's fault, not a bug
            raise
        _fail(printable(str(error)), 1)


def _fail(message: str, code: int) -> NoReturn:
    with contextlib.suppress(OSError):
        print(f"gossipfl: {message}", file=sys.stderr)
    sys.exit(code)


def _interrupt_on_signals() -> None:
    """Debounced: shells and launchers forward signals that we got too, which must not cut saving short."""
    last = -math.inf

    def interrupt(_signal: int, _frame: FrameType | None) -> None:
        nonlocal last
        if time.monotonic() - last > _DEBOUNCE_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as in a background job, or under nohup
            signal.signal(number, interrupt)
