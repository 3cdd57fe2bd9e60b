"""Whether a peer's pulls keep pointing one way, without keeping the pulls."""

from __future__ import annotations

import numpy as np

from gossipfl.weights.tensor_bytes import Array

_FOLD = 1021  # a prime, so that the rows of a layer do not line up and cancel
_SAME_WAY = 0.5  # the cosine. Two draws of noise give about 0.03.


def unit_sketch(vector: Array) -> Array:
    """The vector folded to a few values, and scaled to length 1."""
    cut = vector.size - vector.size % _FOLD
    folded = vector[:cut].reshape(-1, _FOLD).sum(axis=0).astype(np.float64)
    folded[: vector.size - cut] += vector[cut:]
    return folded / (np.linalg.norm(folded) or 1.0)


class PullDirections:
    """Keeps a sketch of each peer's last pull."""

    def __init__(self) -> None:
        self._last: dict[str, Array] = {}

    def steady(self, peer: str, pull: Array) -> bool:
        """Notes the pull, and compares it with this peer's last."""
        folded = unit_sketch(pull)
        before, self._last[peer] = self._last.get(peer), folded
        return before is not None and float(before @ folded) > _SAME_WAY

    def keep_only(self, peers: frozenset[str]) -> None:
        self._last = {peer: last for peer, last in self._last.items() if peer in peers}
