"""How much processor time this process could have, and does not use."""

from __future__ import annotations

import os
import time
from pathlib import Path

_WINDOW_SECONDS = 1.0
_STATISTICS = Path("/proc/stat")


class IdleCores:
    """Follows the kernel's counts for the cores that we may run on. Where it has none, no core is idle."""

    def __init__(self) -> None:
        self._since, self._idle_seconds, self._cores = time.monotonic(), _idle_seconds(), 0.0

    def read(self) -> float:
        now = time.monotonic()
        if now - self._since >= _WINDOW_SECONDS:
            before, self._idle_seconds = self._idle_seconds, _idle_seconds()
            self._cores, self._since = max(self._idle_seconds - before, 0) / (now - self._since), now
        return self._cores


def _idle_seconds() -> float:
    try:
        rows = [line.split() for line in _STATISTICS.read_text().splitlines()]
    except OSError:
        return 0.0
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    return sum(int(row[4]) for row in rows if row[0] in ours) / os.sysconf("SC_CLK_TCK")
