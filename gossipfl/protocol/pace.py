"""How often to exchange: as often as the link allows, within a small share of one core's time."""

from __future__ import annotations

CPU_SHARE = 0.03  # adding the pulls, swapping tables and checking the model take about 1% more
_MIN_SECONDS = 0.005  # between exchanges, however cheap they are


class Pace:
    """A debt of rest. Each exchange adds its CPU cost over the share, and time pays it off."""

    def __init__(self) -> None:
        self._rested_at = 0.0
        self.interval = _MIN_SECONDS  # the usual rest that one exchange costs

    def spend(self, cpu_seconds: float, started: float) -> None:
        rest = max(cpu_seconds / CPU_SHARE, _MIN_SECONDS)
        # An odd costly exchange, such as a first contact, must not stop mixing for long.
        usual = rest if self.interval == _MIN_SECONDS else min(rest, 2 * self.interval)
        self.interval += 0.25 * (usual - self.interval)
        self._rested_at = max(self._rested_at, started - self.interval) + min(usual, 2 * self.interval)

    def wait(self, now: float) -> float:
        """Seconds until this node may dial."""
        return max(self._rested_at - now, 0.0)

    def may_answer(self, now: float) -> bool:
        """Answering may run further into debt than dialling, or two nodes would rarely be ready together."""
        return self.wait(now) <= 2 * self.interval
