"""Measuring how far the nodes' data differ.

Nodes with like data drift apart by chance, in a new direction each time. Under skew each is drawn towards its
own classes, so the gap to a peer keeps its direction: that of the weights, or of BatchNorm's statistics.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from gossipfl.learning.tuning import Tuning
from gossipfl.protocol.records import Member
from gossipfl.weights.directions import unit_sketch
from gossipfl.weights.pull import Gap
from gossipfl.weights.tensor_bytes import Array

_REMEMBERED_PEERS = 8
_FIRST_SAMPLES = 4


@dataclass(frozen=True)
class _Directions:
    """A fading sum of unit vectors, for the weights and for the statistics."""

    total: Array = 0.0
    squares: Array = 0.0  # what the vectors' products with themselves add to its square
    weight: float = 0.0
    weight_squares: float = 0.0
    count: int = 0
    at_step: float = -math.inf

    def adding(self, new: Array, kept: float, step: int) -> _Directions:
        sums = (kept * self.total + new, kept**2 * self.squares + (new**2).sum(1))
        return _Directions(
            *sums, kept * self.weight + 1, kept**2 * self.weight_squares + 1, self.count + 1, step
        )

    def mean_cosine(self) -> float:
        """Between two of the vectors; the greater of the two kinds'."""
        return float(((self.total**2).sum(1) - self.squares).max() / (self.weight**2 - self.weight_squares))


class Skew:
    """Keeps the directions of the gaps to each recent partner."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._seen: dict[str, _Directions] = {}  # the latest partner last
        self._cosines: dict[str, float] = {}

    def note(self, peer: str, gap: Gap, step: int) -> None:
        tuning = self._tuning
        seen = self._seen[peer] = self._seen.pop(peer, _Directions())
        if step >= seen.at_step + tuning.skew_steps:
            new = np.stack([unit_sketch(gap.direction), unit_sketch(gap.statistics)])
            seen = self._seen[peer] = seen.adding(new, 1 - tuning.skew_smoothing, step)
            if seen.count >= _FIRST_SAMPLES:
                self._cosines[peer] = seen.mean_cosine()
        if len(self._seen) > _REMEMBERED_PEERS:
            oldest = next(iter(self._seen))
            del self._seen[oldest]
            self._cosines.pop(oldest, None)

    def level(self, with_other_data: Sequence[Member]) -> float:
        """From 0 to 1. Peers count as skewed until their gaps have shown otherwise."""
        if not with_other_data:
            return 0.0
        cosines = [self._cosines[peer.id] for peer in with_other_data if peer.id in self._cosines]
        steadiness, tuning = max(cosines, default=1.0), self._tuning
        return min(max((steadiness - tuning.even_up_to) / (tuning.skewed_from - tuning.even_up_to), 0.0), 1.0)
