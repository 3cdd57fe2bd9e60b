"""Whom a node has mixed with lately, and how far from theirs its weights were."""

from __future__ import annotations

from gossipfl.protocol.activity import MAX_PARTNERS, MAX_TALLY, MILLION, SHORT_ID
from gossipfl.weights.pull import Gap

_RECENT = 8 * MAX_PARTNERS  # exchanges, after which a peer that was in none of them is no partner


class DistanceMeter:
    """Keeps the distance to each recent partner, relative to the size of our own weights."""

    def __init__(self) -> None:
        self._count = 0
        self._partners: dict[str, tuple[int, int | None]] = {}  # the count and the distance; the latest last

    def note(self, peer: str, gap: Gap | None) -> None:
        _, distance = self._partners.pop(peer, (0, None))
        if gap and gap.our_norm:
            distance = round(min(MAX_TALLY, MILLION * gap.distance / gap.our_norm))
        self._count += 1
        self._partners[peer] = (self._count, distance)
        if len(self._partners) > MAX_PARTNERS:
            del self._partners[next(iter(self._partners))]

    def partners(self) -> dict[str, int | None]:
        return {
            peer[:SHORT_ID]: distance
            for peer, (count, distance) in self._partners.items()
            if self._count - count < _RECENT
        }
