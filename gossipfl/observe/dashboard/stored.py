"""What the local state folder holds, for a node's own page and for one with no fleet to look at."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path

from gossipfl.errors import GossipError
from gossipfl.observe.dashboard.history import NodeHistory
from gossipfl.observe.points import Points, stored_points
from gossipfl.protocol.messages import Catalogue
from gossipfl.store.folder import METRICS, MODEL, RESULT, VERSIONS
from gossipfl.store.history import read_catalogue


class StoredRun:
    """Read without the folder's lock, and again only when a file has changed."""

    def __init__(self, folder: Path) -> None:
        self.catalogue, self.history = Catalogue(), NodeHistory()
        self.final = False
        self._folder = folder
        self._read_at: list[float] = []

    def refresh(self) -> None:
        """It may hash a model, so it is for a worker thread."""
        changed_at = [self._changed_at(name) for name in (RESULT, MODEL, VERSIONS)]
        if changed_at == self._read_at:
            return
        self._read_at, self.final = changed_at, False
        with contextlib.suppress(GossipError):
            self.catalogue = read_catalogue(self._folder)
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            self.final = json.loads((self._folder / RESULT).read_bytes())["final"] is True
        points, stored = Points(), stored_points(self._folder / METRICS)
        for point in stored:
            points.add(point, at_once=point is stored[-1])
        ended = time.monotonic() - max(time.time() - self._changed_at(METRICS), 0)
        self.history = NodeHistory(points.kept, ended - stored[-1].second if stored else 0)

    def _changed_at(self, name: str) -> float:
        try:
            return (self._folder / name).stat().st_mtime
        except OSError:
            return 0.0
