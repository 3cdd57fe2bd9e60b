"""What an exchange of either kind hands to the trainer, and what it has found out about the two models."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from gossipfl.weights.tensor_bytes import Array, Tensors


@dataclass(frozen=True)
class Pull:
    """Amounts to add to the weights, and the peer's values of the buffers, by name."""

    share: float  # how far each buffer moves towards the peer's
    weights: Tensors = field(default_factory=dict)
    buffers: Tensors = field(default_factory=dict)
    # For a matrix that is not in `weights`, the amount is `left[name].T @ right[name]`.
    left: Tensors = field(default_factory=dict)
    right: Tensors = field(default_factory=dict)

    def clipped(self, factor: float) -> Pull:
        """Scales the amounts in place, and leaves the buffers out."""
        for amount in (*self.weights.values(), *self.left.values()):
            amount *= np.float32(factor)
        return Pull(0.0, self.weights, {}, self.left, self.right)


@dataclass(frozen=True)
class Gap:
    """The peer's weights less ours, as an exchange has seen them. Sizes are Euclidean norms."""

    seen: float  # of the part that the pull closes
    distance: float  # of all of it; at low rank, an estimate
    our_norm: float
    direction: Array  # a sketch of the seen part, which exchanges of both kinds make alike
    statistics: Array  # the gaps of the buffers, each as a part of its two values


def relative_gaps(ours: Array, theirs: Array) -> Array:
    return (theirs - ours) / (np.abs(ours) + np.abs(theirs) + np.float32(1e-30))
