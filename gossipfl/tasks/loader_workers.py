"""A data loader's worker processes: how they end, and the errors that they pass on."""

from __future__ import annotations

import os
import re
import signal
from typing import Callable

_WORKER_LOST = re.compile(r"DataLoader worker \(pid|shared memory|unable to write to file </torch_")
_GRACE_SECONDS = 2


def start_worker(then: Callable[[int], object] | None, index: int) -> None:
    """A `worker_init_fn` that leaves it to the node to end its workers, when every process is signalled.

    A worker that a signal cuts short may keep a lock that it shares with the node, which then never exits.
    And torch raises in the node, even as it saves, if a worker dies of one. SIGTERM is also how Python ends
    them at exit, so it is obeyed after a grace, by when the worker is idle.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
    if then:
        then(index)


def own_message(error: BaseException) -> str:
    """On one line. A worker's comes last, after its whole traceback."""
    text = str(error).strip()
    if "\nOriginal Traceback" in text:
        text = text.splitlines()[-1].partition(": ")[2] or text.splitlines()[-1]  # less the type's name
    return " ".join(text.split())


def worker_lost(error: BaseException) -> bool:
    """Whether it is one of those that a shortage of shared memory causes."""
    return bool(_WORKER_LOST.search(own_message(error)))
