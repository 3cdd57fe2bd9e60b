"""The charts' data: each node's journal, laid on one time axis."""

from __future__ import annotations

import statistics
from collections import Counter
from typing import Dict, List, Mapping, Optional

from msgspec.structs import replace

from gossipfl.observe.logs import printable
from gossipfl.protocol.activity import Notice
from gossipfl.protocol.journal import MAX_EVENTS, MAX_POINTS, Journal, Point

MAX_NODES = 64  # with a curve of their own
MAX_OTHER_CHARTS = 8
OTHER = "metric:"  # leads the key of a chart that is none of the usual four

Curve = List[Optional[float]]
Curves = Dict[str, Curve]  # by chart


class NodeHistory:
    """A copy of one process's journal. The times at which its clocks began are on ours."""

    def __init__(self, points: list[Point] | None = None, began: float = 0.0) -> None:
        self.points, self.began = points or [], began
        self.events: list[Notice] = []
        self.started = 0.0
        self.marks = Journal()

    def take(self, answer: Journal, now: float) -> None:
        """The earliest time is the best, as every answer comes late."""
        if answer.edition != self.marks.edition:
            self.points = []
        steady = self.points and abs(now - answer.seconds - self.began) < 2
        self.began = min(self.began, now - answer.seconds) if steady else now - answer.seconds
        self.started = now - answer.uptime
        self.points = [*self.points, *answer.points][-MAX_POINTS:]
        self.events = [*self.events, *answer.events][-MAX_EVENTS:]
        self.marks = replace(answer, points=(), events=(), left=False)


class Charts:
    """The curves of some nodes, and their medians. `score` names the metric of the chart "score"."""

    def __init__(self, histories: Mapping[str, NodeHistory], score: str) -> None:
        drawn = {name: each for name, each in sorted(histories.items()) if each.points}
        began = min((each.began + each.points[0].second for each in drawn.values()), default=0.0)
        shifts = {name: round(each.began - began) for name, each in drawn.items()}
        span = max(
            (shifts[name] + point.second for name, each in drawn.items() for point in each.points), default=-1
        )
        self._step = 2 ** (max(span, 0) // MAX_POINTS).bit_length()
        self.times = [
            began + min(second, span) for second in range(0, span + self._step, self._step) if drawn
        ]
        recorded = Counter(name for each in drawn.values() for name in each.points[-1].metrics)
        self._keys = {"loss": "loss", score: "score"}
        others = sorted(recorded.keys() - self._keys.keys(), key=lambda name: (-recorded[name], name))
        self._keys.update({name: OTHER + printable(name) for name in others[:MAX_OTHER_CHARTS]})
        self.nodes = {name: self._curves(each.points, shifts[name]) for name, each in drawn.items()}
        self.medians = {
            chart: [
                _median(values)
                for values in zip(*(each[chart] for each in self.nodes.values() if chart in each))
            ]
            for chart in sorted({chart for each in self.nodes.values() for chart in each})
        }

    def _curves(self, points: list[Point], shift: int) -> Curves:
        """A value stands until the next point."""
        curves: Curves = {}
        slots = [max(-(-(shift + point.second) // self._step), 0) for point in points]
        for point, slot, following in zip(points, slots, [*slots[1:], 0]):
            values = {self._keys[name]: value for name, value in point.metrics.items() if name in self._keys}
            values.update(
                {name: getattr(point, name) for name in ("distance", "traffic") if getattr(point, name) >= 0}
            )
            end = max(following, slot + 1)
            for chart, value in values.items():
                if chart not in curves:
                    curves[chart] = [None] * len(self.times)
                curves[chart][slot:end] = [float(f"{value:.4g}")] * (end - slot)
        return curves


def _median(values: tuple[float | None, ...]) -> float | None:
    known = [value for value in values if value is not None]
    return float(f"{statistics.median(known):.4g}") if known else None
