"""Reading an error that a data loader's worker process has passed on."""

from __future__ import annotations

import re

_WORKER_LOST = re.compile(r"DataLoader worker \(pid|shared memory|unable to write to file </torch_")


def own_message(error: BaseException) -> str:
    """On one line. A worker's comes last, after its whole traceback."""
    text = str(error).strip()
    return " ".join((text.splitlines()[-1] if "\nOriginal Traceback" in text else text).split())


def worker_lost(error: BaseException) -> bool:
    """Whether it is one of those that a shortage of shared memory causes."""
    return bool(_WORKER_LOST.search(own_message(error)))
