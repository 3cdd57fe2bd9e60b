"""A node's latest warnings, kept for its row and its journal, so that any dashboard can show them."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any, Callable

from gossipfl.observe.logs import Log
from gossipfl.protocol import activity
from gossipfl.protocol.activity import MAX_DETAIL, MAX_NAME, Notice, clipped
from gossipfl.protocol.journal import MAX_EVENTS

_EVIDENT = ("peer lost",)  # from the member table, and every node would report it at once
MILESTONES = ("finished", "cooled down", "order obeyed", "run reopened", "started anew")


class NoticeLog:
    """A log that also keeps its latest warnings. The trainer's thread may write to it too."""

    def __init__(self, log: Log, clock: Callable[[], float]) -> None:
        self.notices: deque[Notice] = deque(maxlen=activity.MAX_NOTICES)
        self.debug = log.debug  # called in each exchange
        self._journal: deque[tuple[int, Notice]] = deque(maxlen=MAX_EVENTS)
        self._numbers = itertools.count(1)
        self._log = log
        self._clock = clock
        self._began = clock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._log, name)

    def seconds(self) -> int:
        return int(self._clock() - self._began)

    def journal_since(self, count: int) -> tuple[tuple[Notice, ...], int]:
        """The events after the first `count`, and the count now."""
        new = [each for each in tuple(self._journal) if each[0] > count]
        return tuple(notice for _, notice in new), new[-1][0] if new else count

    def info(self, event: str, **fields: Any) -> None:
        if event in MILESTONES:
            model = f"With the model {fields['sha256'][:8]}." if event == "finished" else ""
            self._keep(event, {"detail": model or fields.get("kind", "")})
        self._log.info(event, **fields)

    def warning(self, event: str, **fields: Any) -> None:
        self._note(event, fields)
        self._log.warning(event, **fields)

    def error(self, event: str, **fields: Any) -> None:
        self._note(event, fields)
        self._log.error(event, **fields)

    def _note(self, event: str, fields: dict[str, Any]) -> None:
        notice = self._keep(event, fields)
        if event not in _EVIDENT:
            self.notices.append(notice)

    def _keep(self, event: str, fields: dict[str, Any]) -> Notice:
        peer, detail = str(fields.get("peer", "")), str(fields.get("detail", ""))
        notice = Notice(
            self.seconds(), clipped(event, MAX_NAME), clipped(peer, MAX_NAME), clipped(detail, MAX_DETAIL)
        )
        self._journal.append((next(self._numbers), notice))
        return notice
