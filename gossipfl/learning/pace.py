"""How often to exchange: as often as each link allows, within a share of the training time."""

from __future__ import annotations

from typing import Sequence

from gossipfl.learning.tuning import Tuning
from gossipfl.protocol.records import Member, State

_MIN_SECONDS = 0.005  # between exchanges, however cheap they are
# With a core to spare, the event loop still keeps Python's lock from the trainer for this part of its time.
_LOCK_SHARE = 0.25


def training_lost(trainer_seconds: float, loop_seconds: float, idle_cores: float) -> float:
    """Of an exchange's CPU time in the two threads, what the trainer has to do without."""
    return trainer_seconds + loop_seconds * max(1 - idle_cores, _LOCK_SHARE)


def time_share(ours: Member, with_other_data: Sequence[Member], skew: float, tuning: Tuning) -> float:
    speeds = [member.speed for member in with_other_data if member.state is State.TRAINING]
    haste = min(max(max(speeds) / ours.speed, 1.0), tuning.max_haste) if speeds and ours.speed else 1.0
    need = 1.0 if speeds and tuning.closing_from < ours.progress < 1 else skew
    return tuning.time_share + need * (haste * tuning.skewed_time_share - tuning.time_share)


class Pace:
    """A rate limiter for exchanges. Each earns a rest, and rests add up."""

    def __init__(self) -> None:
        self.interval = _MIN_SECONDS  # the usual rest that one exchange costs
        self._rested_at = 0.0

    def spend(self, rest: float, started: float) -> None:
        rest = max(rest, _MIN_SECONDS)
        # An odd costly exchange must not stop mixing for long.
        usual = rest if self.interval == _MIN_SECONDS else min(rest, 2 * self.interval)
        self.interval += 0.25 * (usual - self.interval)
        self._rested_at = max(self._rested_at, started - self.interval) + min(usual, 2 * self.interval)

    def wait(self, now: float) -> float:
        """Seconds until this node may dial."""
        return max(self._rested_at - now, 0.0)

    def may_answer(self, now: float) -> bool:
        """A node answers sooner than it dials, or two nodes would rarely be ready together."""
        return self.wait(now) <= 2 * self.interval
