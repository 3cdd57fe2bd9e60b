"""How long exchanges take on each link, and what follows: their kind, and whether two may run at once."""

from __future__ import annotations

import math
from dataclasses import dataclass

_SMOOTHING = 0.25
_ABOUT_AS_QUICK = 1.3  # a dense exchange closes the whole gap, so it is worth this much more time
_DENSE_SHARE = 0.1  # of a link's time, for dense exchanges that take longer than that
_STALE_STEPS = 12  # a pull that comes later than this harms more than a dense one helps
_SLOWER = 4  # times, for an open exchange not to be waited for
_PATIENCE_SECONDS = 0.1
_SLOW_SECONDS = 0.02  # for a low-rank transfer
_FAR_SECONDS = 0.03  # a round trip from which the wait, and not the link's rate, sets the pace


@dataclass
class LinkTimes:
    """Of one link. An exchange's time is the longer of its duration and the rest that it earns."""

    dense_at: float  # when the last dense exchange ended, or the link was first used
    round_trip: float = math.inf  # the least
    low_rank: float = 0.0
    dense: float = 0.0
    transfer: float = math.inf  # the least that a low-rank one has taken, beside our own computing
    last: float = 0.0  # the last one's duration

    def note_round_trip(self, seconds: float) -> None:
        self.round_trip = min(self.round_trip, seconds or math.inf)

    def note(self, seconds: float, duration: float, computing: float, now: float, *, dense: bool) -> None:
        self.last = duration
        if dense:
            self.dense, self.dense_at = _smoothed(self.dense, seconds), now
        else:
            self.low_rank = _smoothed(self.low_rank, seconds)
            self.transfer = min(self.transfer, duration - computing)

    def dense_due(self, now: float, step_seconds: float, byte_ratio: float) -> bool:
        """Until one has been timed, its transfer is taken to be slower by the ratio of their bytes."""
        if not self.low_rank:
            return False
        if 0 < self.dense <= _ABOUT_AS_QUICK * self.low_rank:
            return True
        seconds = self.dense or self.low_rank + byte_ratio * max(self.transfer - self.round_trip, 0)
        return seconds <= min(_DENSE_SHARE * (now - self.dense_at), _STALE_STEPS * step_seconds)

    @property
    def at_once(self) -> int:
        """Two exchanges keep a slow uplink busy. On a fast one, the second only makes both pulls stale."""
        return 2 if _SLOW_SECONDS < self.transfer < math.inf else 1

    def may_overlap(self, other_seconds: float, step_seconds: float) -> bool:
        """Whether another link's exchange is no rival for our uplink, as it is far slower or only waits."""
        far = max(_FAR_SECONDS, step_seconds) < self.round_trip < math.inf
        return far or other_seconds > max(_SLOWER * (self.last or step_seconds), _PATIENCE_SECONDS)


def _smoothed(mean: float, seconds: float) -> float:
    return mean + _SMOOTHING * (seconds - mean) if mean else seconds
