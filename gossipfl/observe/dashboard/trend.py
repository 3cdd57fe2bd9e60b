"""Where the fleet is heading: whether its loss falls, and when its budget will be spent."""

from __future__ import annotations

import statistics
from collections import deque

from gossipfl.protocol.records import Lineage

_MEDIAN_WINDOW = 5  # refreshes
_MAX_LOSSES = 600
_MIN_SECONDS = 3.0
_PACE_SECONDS = 120.0
_SETBACK = 0.02  # progress falls by this much only if the budget has grown or the run has begun anew
_FALL = 0.05
_RISE, _MIN_RISE = 0.5, 0.3
_FLAT_SECONDS, _FLAT_PROGRESS = 120.0, 0.1  # a look at a small part of a long run proves nothing


class Trend:
    """The smoothed median loss and the rate of progress."""

    def __init__(self) -> None:
        self.first_loss: float | None = None
        self._raw: deque[float] = deque(maxlen=_MEDIAN_WINDOW)
        self._losses: deque[float] = deque(maxlen=_MAX_LOSSES)
        self._progress: deque[tuple[float, float]] = deque()  # the time and the progress
        self._start = (0.0, 0.0)
        self._lineage: Lineage | None = None

    def update(self, now: float, progress: float, loss: float | None, lineage: Lineage | None) -> None:
        """Called while the fleet trains, with the median of its nodes' losses, and its round."""
        if not self._progress or progress < self._progress[-1][1] - _SETBACK or lineage != self._lineage:
            self._start, self._lineage = (now, progress), lineage
            for past in (self._raw, self._losses, self._progress):
                past.clear()
        self._progress.append((now, progress))
        while now - self._progress[0][0] > _PACE_SECONDS:
            self._progress.popleft()
        if loss is not None:
            if not self._raw and (self.first_loss is None or loss > self.first_loss):
                self.first_loss = loss
            self._raw.append(loss)
            self._losses.append(statistics.median_low(self._raw))

    def note_first_loss(self, loss: float) -> None:
        """From before the dashboard was opened."""
        self.first_loss = loss if self.first_loss is None else max(loss, self.first_loss)

    @property
    def loss(self) -> float | None:
        return self._losses[-1] if self._losses else None

    @property
    def best_loss(self) -> float:
        return min(self._losses)

    @property
    def falling(self) -> bool:
        first, loss = self.first_loss, self.loss
        return first is not None and loss is not None and first - loss > _FALL * abs(first)

    @property
    def rising(self) -> bool:
        loss = self.loss
        return loss is not None and loss - self.best_loss > max(_RISE * abs(self.best_loss), _MIN_RISE)

    @property
    def flat(self) -> bool:
        """A later round may begin with a loss that is as low as it gets."""
        if self.loss is None or self.falling or (self._lineage and self._lineage.round > 1):
            return False
        (began, then), (now, progress) = self._start, self._progress[-1]
        return now - began >= _FLAT_SECONDS and progress - then >= _FLAT_PROGRESS

    @property
    def seconds_left(self) -> float | None:
        if not self._progress:
            return None
        (began, then), (now, progress) = self._progress[0], self._progress[-1]
        if now - began < _MIN_SECONDS or progress - then < 1e-9:
            return None
        return (1 - progress) * (now - began) / (progress - then)
