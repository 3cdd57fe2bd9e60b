"""Measuring how far the nodes' data differ.

Nodes with like data drift apart by chance, in a new direction each time. Under skew each is drawn towards its
own classes, so the gap to a peer keeps its direction: that of the weights, or of BatchNorm's statistics.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from gossipfl.learning.tuning import Tuning
from gossipfl.protocol.records import Member
from gossipfl.weights.directions import unit_sketch
from gossipfl.weights.pull import Gap
from gossipfl.weights.tensor_bytes import Array

_REMEMBERED_PEERS = 8


class Skew:
    """Keeps a running mean of the gap's direction, for each recent partner."""

    def __init__(self, tuning: Tuning) -> None:
        self.closed = 0.0  # the part of a squared gap that recent exchanges saw: 1 if they are dense
        self._tuning = tuning
        self._means: dict[str, Array] = {}  # the latest partner last

    def note(self, peer: str, gap: Gap) -> None:
        closed = (gap.seen / gap.distance) ** 2 if gap.distance else 1.0
        self.closed += self._tuning.skew_smoothing * (closed - self.closed)
        new = np.stack([unit_sketch(gap.direction), unit_sketch(gap.statistics)])
        mean = self._means.pop(peer, new)
        self._means[peer] = mean + self._tuning.skew_smoothing * (new - mean)
        if len(self._means) > _REMEMBERED_PEERS:
            del self._means[next(iter(self._means))]

    def level(self, with_other_data: Sequence[Member]) -> float:
        """From 0 to 1. Peers count as skewed until their gaps have shown otherwise."""
        if not with_other_data:
            return 0.0
        means = [self._means[peer.id] for peer in with_other_data if peer.id in self._means]
        steadiness, tuning = (
            max((float(row @ row) for mean in means for row in mean), default=1.0),
            self._tuning,
        )
        return min(max((steadiness - tuning.even_up_to) / (tuning.skewed_from - tuning.even_up_to), 0.0), 1.0)
