"""Sharing Adam's second moments.

Adam scales each gradient by its own recent size, and so magnifies the faint gradients of classes that a node
lacks. With the fleet's moments it does not. Those of a matrix travel as their row and column means, from
which Adafactor's estimate is made; a node whose peer has the same means keeps its own moments exactly.
"""

from __future__ import annotations

import numpy as np

from gossipfl.weights import tensor_bytes
from gossipfl.weights.low_rank import Factoring, joined
from gossipfl.weights.pull import Pull
from gossipfl.weights.tensor_bytes import Tensors

_LEAST, _MOST = 2.0**-100, 2.0**60  # they travel as 16-bit logarithms


def max_bytes(factoring: Factoring) -> int:
    return 2 * sum(_sizes(factoring).values()) + 1024


def encode(factoring: Factoring, means: Tensors) -> bytes:
    """`means` has a matrix's row means and then its column means. NaN stands for what it lacks."""
    flat = joined(means.get(name, np.full(size, np.nan)) for name, size in _sizes(factoring).items())
    with np.errstate(invalid="ignore"):
        logarithms = np.where(flat <= _MOST, np.log2(np.maximum(flat, _LEAST)), np.nan)
    return tensor_bytes.dump({"moments": logarithms.astype(np.float16)})


def pull_between(factoring: Factoring, ours: bytes, theirs: bytes, share: float) -> Pull:
    """What to add to our moments. Raises ValueError if the peer's are bad."""
    a, b = (_decode(factoring, data) for data in (ours, theirs))
    pull = Pull(share)
    for name in a.keys() & b.keys():
        if name in factoring.matrices:
            rows = factoring.matrices[name][0]
            pull.left[name] = np.stack([b[name][:rows], -a[name][:rows]]) * np.float32(share)
            pull.right[name] = np.stack([side[rows:] / side[rows:].mean() for side in (b[name], a[name])])
        else:
            pull.weights[name] = (b[name] - a[name]) * np.float32(share)
    return pull


def _sizes(factoring: Factoring) -> dict[str, int]:
    matrices = {name: sum(sides) for name, sides in factoring.matrices.items()}
    return {**matrices, **{spec.name: spec.size for spec in factoring.vectors}}


def _decode(factoring: Factoring, data: bytes) -> Tensors:
    sizes, flat = _sizes(factoring), tensor_bytes.load(data).get("moments")
    if flat is None or (flat.dtype, flat.shape) != (np.float16, (sum(sizes.values()),)):
        raise ValueError("it does not hold this model's second moments")
    with np.errstate(invalid="ignore"):
        values = np.exp2(flat.astype(np.float32).clip(np.log2(_LEAST), np.log2(_MOST)), dtype=np.float32)
    pieces = zip(sizes, np.split(values, np.cumsum(list(sizes.values()), dtype=np.int64)))
    return {name: piece for name, piece in pieces if not np.isnan(piece).any()}
