"""A model file less the tensors that its receiver holds already, such as a frozen base."""

from __future__ import annotations

import hashlib
from typing import Mapping, Sequence

import numpy as np

from gossipfl.weights import tensor_bytes
from gossipfl.weights.tensor_bytes import Array

FROM_VALUES = 2**16  # a smaller model is always sent whole
HASH_BYTES = 16


def hashes(names: Sequence[str], tensors: Mapping[str, Array]) -> bytes:
    return b"".join(_hash(_bytes_of(tensors[name])) for name in names)


def subtract(names: Sequence[str], file: bytes, their_hashes: bytes) -> tuple[bytes, bytes]:
    """A note of what is left out, which is empty if nothing is, and the rest of the file."""
    view, spans = memoryview(file), tensor_bytes.spans(file)
    theirs = {name: their_hashes[i * HASH_BYTES : (i + 1) * HASH_BYTES] for i, name in enumerate(names)}
    held = {name for name, (start, end) in spans.items() if _hash(view[start:end]) == theirs.get(name)}
    if not held:
        return b"", file
    rest = (view[start:end] for name, (start, end) in spans.items() if name not in held)
    note = _hash(view) + bytes(name in held for name in names)
    return note, b"".join([view[: tensor_bytes.header_end(file)], *rest])


def restore(names: Sequence[str], note: bytes, rest: bytes, ours: Mapping[str, Array]) -> bytes:
    """Empty if our tensors have changed since they were hashed. Raises ValueError for a damaged header."""
    held = {name for name, left_out in zip(names, note[HASH_BYTES:]) if left_out}
    view, at = memoryview(rest), tensor_bytes.header_end(rest)
    pieces = [view[:at]]
    for name, (start, end) in tensor_bytes.spans(rest).items():
        pieces.append(_bytes_of(ours[name]) if name in held else view[at : at + end - start])
        at += 0 if name in held else end - start
    file = b"".join(pieces)
    return file if _hash(memoryview(file)) == note[:HASH_BYTES] else b""


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _hash(data: memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:HASH_BYTES]
