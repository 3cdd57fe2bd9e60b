"""The arithmetic of a dense exchange between the dialling node `a` and the answering node `b`.

With reference r, qa = Q(xa - r), qb = Q(xb - r) and s = wb / (wa + wb):

    xa += s * (qb - qa)        xb += (1 - s) * (qa - qb)        r += qa + s * (qb - qa)

The weighted mean is kept whatever Q loses, and what it loses stays in x - r for next time. Both sides
compute the new reference by the same operations on the same bytes, so their copies are identical.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np

from gossipfl.weights import codec, guards
from gossipfl.weights.codec import Coded
from gossipfl.weights.layout import Role
from gossipfl.weights.packing import BLOCK, Packing
from gossipfl.weights.pull import Pull
from gossipfl.weights.tensor_bytes import Array

CHECKSUM_BYTES = 8
FIRST_CONTACT_BITS = 16  # at least: with no reference, the values themselves are rounded


@dataclass(frozen=True)
class Terms:
    """What one side needs to know to mix."""

    bits: int  # of what we send; the peer chooses its own
    dialling: bool
    dialler_share: float  # s
    damping: float = 1.0  # scales both sides' pulls


class Mixer:
    """One side of one exchange, by parts. In place, `snapshot` becomes the pull and `reference` the next."""

    def __init__(self, packing: Packing, snapshot: Array, reference: Array, terms: Terms) -> None:
        self._packing = packing
        self._parts = packing.parts
        self._snapshot = snapshot
        self._reference = reference
        self._terms = terms
        self._share = terms.damping * (terms.dialler_share if terms.dialling else 1 - terms.dialler_share)
        self._ours: dict[int, tuple[Coded, float]] = {}
        # Reused for every part: mapping fresh pages for each would cost more than the arithmetic.
        self._room = np.empty((2, self._parts[0].blocks if self._parts else 0, BLOCK), np.float32)

    def encode(self, index: int) -> bytes:
        """Our part `index`. Raises UnsoundError rather than produce what must not be sent."""
        part = self._parts[index]
        values, reference = part.view(self._snapshot), part.view(self._reference)
        coded = codec.encode(part, values, reference, self._terms.bits, self._room)
        self._ours[index] = (coded, guards.check_coded(part, coded))
        return codec.to_bytes(coded)

    def absorb(self, index: int, data: bytes) -> None:
        """Takes the peer's part `index`, after ours is encoded. Raises ValueError if it is bad."""
        part = self._parts[index]
        reference, pull = part.view(self._reference), part.view(self._snapshot)
        (our_coded, our_peak), their_coded = self._ours.pop(index), codec.from_bytes(part, data)
        guards.check_proportion(our_peak, guards.check_coded(part, their_coded), reference[: part.weights])

        edge = max(our_coded.quantised(part), their_coded.quantised(part))
        ours = codec.decode(part, our_coded, reference, edge, self._room[0])
        theirs = codec.decode(part, their_coded, reference, edge, self._room[1])
        pull[part.weights :] = theirs[part.weights :]

        a, b = (ours, theirs) if self._terms.dialling else (theirs, ours)
        gap = np.subtract(b, a, out=b)
        factor = self._share if self._terms.dialling else -self._share
        np.multiply(gap[: part.weights], np.float32(factor), out=pull[: part.weights])

        gap *= np.float32(self._terms.dialler_share)
        a += gap
        reference[:edge] += a[:edge]
        reference[edge:] = a[edge:]

    def pull(self) -> Pull:
        weights, buffers = (self._packing.views(self._snapshot, role) for role in (Role.WEIGHT, Role.BUFFER))
        return Pull(self._share, weights, buffers)


def checksums(packing: Packing, snapshot: Array) -> bytes:
    """Swapped at a first contact, so that tensors which both sides hold alike need not travel."""
    slots = (slot.view(snapshot).reshape(-1) for slot in packing.slots)
    return b"".join(hashlib.sha256(each.data).digest()[:CHECKSUM_BYTES] for each in slots)


def first_reference(packing: Packing, snapshot: Array, ours: bytes, theirs: bytes) -> Array:
    """Zeros, and the tensors whose checksums are equal."""
    reference = packing.zeros()
    for slot, at in zip(packing.slots, range(0, len(ours), CHECKSUM_BYTES)):
        if ours[at : at + CHECKSUM_BYTES] == theirs[at : at + CHECKSUM_BYTES]:
            slot.view(reference)[...] = slot.view(snapshot)
    return reference
