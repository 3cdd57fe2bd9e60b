"""A run's figures over time, in bounded room."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable

from gossipfl.observe.metrics import COUNTS, read_columns
from gossipfl.protocol.journal import MAX_POINTS, Point
from gossipfl.protocol.records import MAX_COUNT, MAX_METRICS, MAX_TEXT


class Points:
    """When it is full, every other point is dropped, and later ones come half as often."""

    def __init__(self, earlier: Iterable[Point] = ()) -> None:
        self.kept: list[Point] = []
        self.edition = 1  # rises whenever a point that was kept is dropped
        self._interval = 1.0
        for point in earlier:
            self.add(point)

    def add(self, point: Point, *, at_once: bool = False) -> None:
        kept = self.kept
        if kept and point.second < kept[-1].second + self._interval and not at_once:
            return
        if len(kept) >= MAX_POINTS:
            del kept[1::2]
            self.edition += 1
            self._interval = (kept[-1].second - kept[0].second) / len(kept)
        kept.append(point)


def stored_points(table: Path) -> list[Point]:
    """From metrics.csv, if there is one. Each holds the latest value of every metric, as a row does."""
    try:
        columns = read_columns(table)
    except OSError:
        return []
    changes: dict[int, dict[str, float]] = {}
    for name in [name for name in columns if name not in COUNTS][:MAX_METRICS]:
        for seconds, value in columns[name]:
            changes.setdefault(min(int(seconds), MAX_COUNT), {})[name[:MAX_TEXT]] = value
    points: list[Point] = []
    for second in sorted(changes):
        points.append(Point(second, {**(points[-1].metrics if points else {}), **changes[second]}))
    return points
