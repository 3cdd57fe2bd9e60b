"""The batch size of a built-in task that was given none.

A node takes only its part of the fleet's steps. The trend wins those back on like data, but not under skew,
so there the nodes divide the batch between them instead. And a small set gets small batches, as a run of a
few dozen steps learns nothing.
"""

from __future__ import annotations

import math

_WANTED_STEPS = 500  # of one node, in a full run


class BatchSize:
    """A power of two between two bounds, so that a GPU tunes its kernels for few shapes."""

    def __init__(self, least: int, most: int) -> None:
        self._least, self._most = least, most
        self.current = most
        self.step_gain = 1.0  # our steps per sample, over those of one node with all the data

    def adapt(self, samples: float, nodes: int, skew: float) -> None:
        """`samples` is what this node would train on in a full run."""
        for_steps = samples / _WANTED_STEPS
        self.current = self._bounded(min(for_steps, self._most / nodes**skew))
        self.step_gain = self._bounded(for_steps * nodes) / self.current

    def _bounded(self, size: float) -> int:
        return min(max(int(2 ** round(math.log2(max(size, 1)))), self._least), self._most)
