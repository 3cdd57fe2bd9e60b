"""Keeping this node's journal, and handing it to the dashboards that follow it."""

from __future__ import annotations

import asyncio
import statistics
from pathlib import Path
from typing import Callable

from gossipfl.node.runtime import Runtime
from gossipfl.observe.points import Points, stored_points
from gossipfl.protocol.activity import MILLION, Activity
from gossipfl.protocol.journal import Journal, Point
from gossipfl.protocol.records import WILL_TRAIN, Member

_READER_SECONDS = 4.0  # for which one counts as following, and for which a leaving node waits for it
_DOWNLOAD_SECONDS = 120.0  # the same, while it is still taking the model
_DOWNLOAD_BYTES = 2**15
_POLL_SECONDS = 0.05
_MAX_READERS = 64


class JournalKeeper:
    """Samples our row. The points of earlier starts come from metrics.csv."""

    def __init__(self, runtime: Runtime, table: Path) -> None:
        self._runtime, self._table = runtime, table
        self._points: Points | None = None
        self._began = 0.0  # the run, on our clock
        self._last = Activity()
        self._readers: dict[str, float] = {}  # and when each last asked
        self._left = False

    def note(self, me: Member, seconds: float) -> None:
        """`seconds` are those of the run. Once it rests, only new scores are worth a point."""
        if self._points is None:
            self._points = Points(each for each in stored_points(self._table) if each.second < seconds)
        last, activity = self._last, me.activity or Activity()
        self._last, self._began = activity, self._runtime.now() - seconds
        kept, elapsed = self._points.kept, activity.seconds - last.seconds
        resting = me.result is not None and me.state not in WILL_TRAIN
        if resting and (not me.metrics or (kept and kept[-1].metrics == me.metrics)):
            return
        distances = [each / MILLION for each in activity.partners.values() if each is not None]
        point = Point(
            int(seconds),
            me.metrics,
            statistics.median_low(distances) if distances else -1,
            (activity.bytes_sent - last.bytes_sent) / elapsed if elapsed > 0 else -1,
        )
        self._points.add(point, at_once=resting)

    def answer(self, request: Journal) -> Journal:
        now, log, points = self._runtime.now(), self._runtime.log, self._points or Points()
        self._readers.pop(request.reader, None)
        if not request.left:
            self._readers = dict([*self._readers.items(), (request.reader, now)][-_MAX_READERS:])
        events, count = log.journal_since(request.event_count)
        new = points.kept[request.point_count if request.edition == points.edition else 0 :]
        return Journal(
            "",
            points.edition,
            len(points.kept),
            count,
            self._left,
            tuple(new),
            events,
            now - self._began if self._points else 0,
            now - self._runtime.started,
        )

    async def close(self, bytes_sent: Callable[[], int]) -> None:
        """Waits a moment for those who follow us, so that they see the end and can still serve the model."""
        now, self._left = self._runtime.now, True
        began = progressed_at = now()
        self._readers = {reader: at for reader, at in self._readers.items() if began - at < _READER_SECONDS}
        sent = bytes_sent()
        while self._readers and now() < min(progressed_at + _READER_SECONDS, began + _DOWNLOAD_SECONDS):
            await asyncio.sleep(_POLL_SECONDS)
            if bytes_sent() > sent + _DOWNLOAD_BYTES:
                progressed_at, sent = now(), bytes_sent()
