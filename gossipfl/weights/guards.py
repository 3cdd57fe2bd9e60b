"""Which values may be sent, accepted or kept as a good snapshot."""

from __future__ import annotations

from typing import Mapping

from gossipfl.weights.codec import Coded
from gossipfl.weights.layout import Layout, Role
from gossipfl.weights.packing import Part
from gossipfl.weights.tensor_bytes import Array

MAX_WEIGHT = 1e9  # past this, training has diverged
MAX_BUFFER = 1e30  # variances of raw inputs are honestly huge, so buffers need only room for arithmetic
_CEILING_FLOOR = 1e4
_CEILING_RATIO = 1e3


class UnsoundError(ValueError):
    """Values that are not finite, or are absurdly large."""


def peak(array: Array) -> float:
    """The largest magnitude; NaN if any value is."""
    return max(float(array.max()), -float(array.min())) if array.size else 0.0


def ceiling_for_peers(our_peak: float) -> float:
    """The largest weight accepted from a peer, given the largest of our own."""
    return min(max(_CEILING_FLOOR, _CEILING_RATIO * our_peak), MAX_WEIGHT)


def check_model(layout: Layout, tensors: Mapping[str, Array]) -> float:
    """Returns the largest weight, or raises UnsoundError naming the first bad tensor."""
    largest = 0.0
    for spec in layout.tensors:
        if spec.role is Role.WEIGHT:
            largest = max(largest, check(tensors[spec.name], MAX_WEIGHT, f'"{spec.name}"'))
        elif spec.role is Role.BUFFER:
            check(tensors[spec.name], MAX_BUFFER, f'"{spec.name}"')
    return largest


def check_coded(part: Part, coded: Coded, ceiling: float) -> None:
    exact_weights = int(coded.changed[coded.quantised(part) : part.weights].sum())
    check(coded.scales, ceiling, "a weight")
    check(coded.exact[:exact_weights], ceiling, "a weight")
    check(coded.exact[exact_weights:], MAX_BUFFER, "a buffer")


def check(array: Array, limit: float, what: str) -> float:
    largest = peak(array)
    if not largest <= limit:
        raise UnsoundError(f"{what} has reached {largest:.3g}")
    return largest
