"""Which values may be sent, accepted or kept as a good snapshot."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence

import numpy as np

from gossipfl.weights.codec import Coded
from gossipfl.weights.layout import Layout, Role
from gossipfl.weights.packing import Part
from gossipfl.weights.tensor_bytes import Array

MAX_WEIGHT = 1e9  # past this, training has diverged
MAX_BUFFER = 1e30  # variances of raw inputs are honestly huge, so buffers need only room for arithmetic
_ORDINARY_WEIGHT = 1e4  # up to this, no weight is suspect
_OUTLIER_RATIO = 1e3
_LIMITS = {Role.WEIGHT: MAX_WEIGHT, Role.BUFFER: MAX_BUFFER}

# `joint_peak`, or its like for tensors that are costly to fetch from their device.
JointPeak = Callable[[Mapping[str, Array], Sequence[str]], float]


class UnsoundError(ValueError):
    """Values that are not finite, or are absurdly large."""


class OutlierError(UnsoundError):
    """Our own weights are out of all proportion to the peer's, which is refusing them at this moment."""


def peak(array: Array) -> float:
    """The largest magnitude; NaN if any value is."""
    return max(float(array.max()), -float(array.min())) if array.size else 0.0


def joint_peak(tensors: Mapping[str, Array], names: Sequence[str]) -> float:
    """The `peak` of the named tensors together."""
    return float(np.max([0.0, *(peak(tensors[name]) for name in names)]))


def check_model(layout: Layout, tensors: Mapping[str, Array], peak_of: JointPeak = joint_peak) -> float:
    """Returns the largest weight. Raises UnsoundError, naming the first bad tensor."""
    peaks = {
        role: peak_of(tensors, [spec.name for spec in layout.tensors if spec.role is role])
        for role in _LIMITS
    }
    if not all(peaks[role] <= limit for role, limit in _LIMITS.items()):
        for spec in layout.tensors:
            if spec.role in _LIMITS:
                check(tensors[spec.name], _LIMITS[spec.role], f'"{spec.name}"')
    return peaks[Role.WEIGHT]


def check_optimizer(state: Mapping[str, Array], peak_of: JointPeak) -> None:
    check(np.array(peak_of(state, list(state))), MAX_BUFFER, "the optimizer's state")


def check_local(state: Mapping[str, Array]) -> None:
    """Only for NaN, as a mask or a scheduler's best score may rightly be infinite."""
    if any(array.dtype.kind == "f" and np.isnan(peak(array)) for array in state.values()):
        raise UnsoundError("a private tensor, or one in `state`, has become NaN")


def check_replacement(ours: float, theirs: float) -> None:
    """Compares the largest weights of our model and of one, about as far trained, that is to replace it."""
    if theirs > max(_ORDINARY_WEIGHT, _OUTLIER_RATIO * ours):
        raise _out_of_proportion(theirs)


def check_coded(part: Part, coded: Coded) -> float:
    """Returns the largest weight, or change of a weight, in the part."""
    exact_weights = int(coded.changed[coded.quantised(part) : part.weights].sum())
    check(coded.exact[exact_weights:], MAX_BUFFER, "a buffer")
    return max(check(array, MAX_WEIGHT, "a weight") for array in (coded.scales, coded.exact[:exact_weights]))


def check_proportion(ours: float, theirs: float, reference: Array) -> None:
    """Compares what `check_coded` found on the two sides. Both know all three, so both break off together.

    If only the sound side did, the other would halve its error at each try, until it slipped through.
    """
    if max(ours, theirs) > _ORDINARY_WEIGHT:
        limit = _OUTLIER_RATIO * max(min(ours, theirs), peak(reference))
        if theirs > limit:
            raise _out_of_proportion(theirs)
        if ours > limit:
            raise OutlierError(f"a weight has reached {ours:.3g}")


def check(array: Array, limit: float, what: str) -> float:
    largest = peak(array)
    if not largest <= limit:
        raise UnsoundError(f"{what} has reached {largest:.3g}")
    return largest


def _out_of_proportion(weight: float) -> UnsoundError:
    return UnsoundError(f"a weight has reached {weight:.3g}, out of all proportion to ours")
