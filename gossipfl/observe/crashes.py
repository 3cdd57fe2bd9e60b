"""A crash dump: the error, the node's state, and the stack of every thread and task. Never the key."""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import json
import os
import re
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Iterable, Iterator

from gossipfl.errors import UsageError
from gossipfl.store.files import write_atomically

_KEY = re.compile(r"gfld?\d+-[a-z0-9]+", re.IGNORECASE)


@dataclass(frozen=True)
class CrashDumps:
    """Where crash dumps go, and whether they include the weights."""

    folder: Path
    with_weights: bool


_enabled: CrashDumps | None = None


def enable_crash_dumps(path: str | os.PathLike[str] | None, include_weights: bool = False) -> None:
    """Makes every node in this process, running or not yet started, leave a dump if it crashes.

    A crash is an exception that leaves the `with gossipfl.join(...)` block, or a fault within the node.
    No signal handler and no exception hook is installed.

    Args:
        path: The folder, which is made now. None returns each node to its `crash_dumps` option.
        include_weights: Save the weights as they were at the crash, too.
    """
    global _enabled
    if path is None:
        _enabled = None
        return
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in str(path):
        raise UsageError(f"Crash dumps need the path of a folder, not {path!r:.60}.")
    if not isinstance(include_weights, bool):
        raise UsageError(f"include_weights must be True or False, not {include_weights!r:.60}.")
    folder = Path(os.path.expanduser(path))
    _prepare(folder)
    _enabled = CrashDumps(folder.absolute(), include_weights)


def active_crash_dumps(folder: Path | None, with_weights: bool) -> CrashDumps | None:
    """For a node with these options."""
    if _enabled:
        return CrashDumps(_enabled.folder, _enabled.with_weights or with_weights)
    return CrashDumps(folder, with_weights) if folder else None


def write_crash_dump(folder: Path, node_id: str, error: BaseException, state: dict[str, Any]) -> Path:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads = [
        (names.get(ident, str(ident)), traceback.format_stack(frame))
        for ident, frame in sys._current_frames().items()
    ]
    lines = traceback.format_exception(type(error), error, error.__traceback__)
    fields = {"format": 1, "error": lines, **state, "threads": _by_name(threads), "tasks": _by_name(_tasks())}
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"crash-{node_id}.json"
    # A stack quotes source lines, and a program may spell out its key in one.
    write_atomically(path, _KEY.sub("<key>", json.dumps(fields, indent=2, default=str)).encode())
    return path


@contextlib.contextmanager
def tracing_fatal_signals(folder: Path | None) -> Iterator[None]:
    """After a segmentation fault or an abort no Python code runs, so only the stacks can be saved.

    It takes over those signals, and so is for our own commands alone.
    """
    if folder is None or faulthandler.is_enabled():
        yield
        return
    _prepare(folder)
    path = folder.absolute() / f"fatal-{os.getpid()}.txt"
    with path.open("a") as file:  # in a container, each start has the same process id
        faulthandler.enable(file)
        try:
            yield
        finally:
            faulthandler.disable()
            with contextlib.suppress(OSError):
                if not path.stat().st_size:
                    path.unlink()


def _prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        reason = "" if os.access(folder, os.W_OK | os.X_OK) else "it is not writeable"
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else str(error.strerror)
    if reason:
        raise UsageError(f"Cannot use {folder} for crash dumps: {reason}.")


def _by_name(stacks: Iterable[tuple[str, list[str]]]) -> dict[str, list[str]]:
    named: dict[str, list[str]] = {}
    for name, stack in stacks:
        named[f"{name} ({len(named)})" if name in named else name] = stack
    return named


def _tasks() -> list[tuple[str, list[str]]]:
    try:
        tasks = asyncio.all_tasks()
    except RuntimeError:  # no event loop runs in this thread
        return []
    return [
        (task.get_name(), traceback.StackSummary.extract(_awaits(task.get_coro())).format()) for task in tasks
    ]


def _awaits(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    """`Task.get_stack` gives only the outermost frame of a task that waits."""
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await
