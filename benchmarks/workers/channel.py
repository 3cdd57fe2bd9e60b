"""A worker's end of its line to the benchmark: JSON lines on standard input and output."""

from __future__ import annotations

import json
import os
import select
import sys
from pathlib import Path
from typing import Any


class Channel:
    """Also tells the worker who it is: `rank`, the hosts' `addresses`, its `folder` and its `job`."""

    def __init__(self) -> None:
        brief = json.loads(sys.argv[1])
        self.rank: int = brief["rank"]
        self.addresses: list[str] = brief["addresses"]
        self.folder = Path(brief["folder"])
        self.job: dict[str, Any] = brief["job"]
        # Whatever a library prints goes to the log, where it cannot be taken for a reply.
        self._replies = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        # Unbuffered, or `has_order` would miss a line that was read ahead.
        self._orders = os.fdopen(os.dup(0), "rb", buffering=0)

    @property
    def address(self) -> str:
        return self.addresses[self.rank]

    def reply(self, value: Any) -> None:
        print(json.dumps(value), file=self._replies)

    def order(self) -> Any:
        """Waits for the next order."""
        line = self._orders.readline()
        if not line:
            os._exit(1)  # the benchmark is gone, and a library's threads would keep us alive
        return json.loads(line)

    def has_order(self, within: float = 0) -> bool:
        return bool(select.select([self._orders], [], [], within)[0])

    def pause(self, value: Any = "ready") -> None:
        """Replies, then waits until the benchmark lets all workers go on together."""
        self.reply(value)
        self.order()
