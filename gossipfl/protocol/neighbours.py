"""Who mixes with whom.

Every node orders the mixing nodes on the same two rings and takes those next to it. One ring keeps the
graph connected; the second, in an unrelated order, keeps paths short. A node that comes or goes changes only
the links near it, so the others keep their references.

"""

from __future__ import annotations

import hashlib
import math
import random
from functools import lru_cache
from typing import Iterable, Sequence

from gossipfl.protocol.messages import MAX_MEMBERS
from gossipfl.protocol.records import Member

MAX_NEIGHBOURS = 4
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 8.0


def neighbours(our_id: str, others: Iterable[str]) -> frozenset[str]:
    others = frozenset(others)
    return others if len(others) <= MAX_NEIGHBOURS else _beside(our_id, others | {our_id})


@lru_cache(maxsize=8)
def _beside(our_id: str, ids: frozenset[str]) -> frozenset[str]:
    rings = [sorted(ids, key=places) for places in (_on_first, _on_second)]
    return frozenset(ring[(ring.index(our_id) + side) % len(ring)] for ring in rings for side in (-1, 1))


@lru_cache(maxsize=MAX_MEMBERS)
def _on_first(key: str) -> bytes:
    return _place("0" + key)


@lru_cache(maxsize=MAX_MEMBERS)
def _on_second(key: str) -> bytes:
    return _place("1" + key)


def _place(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


class Partners:
    """When each peer was last mixed with, and which to leave alone for a while."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._mixed: dict[str, float] = {}
        self._not_before: dict[str, float] = {}
        self._failures: dict[str, int] = {}

    def least_recent(self, candidates: Sequence[Member], now: float) -> Member | None:
        ready = [member for member in candidates if self.ready(member.id, now)]
        return min(ready, key=lambda m: (self._mixed.get(m.id, -1.0), self._rng.random()), default=None)

    def most_recent(self, candidates: Sequence[Member]) -> Member | None:
        working = [member for member in candidates if not self.failing(member.id)] or candidates
        return max(working, key=lambda m: (self._mixed.get(m.id, -1.0), self._rng.random()), default=None)

    def ready(self, peer: str, now: float) -> bool:
        return now >= self._not_before.get(peer, now)

    def soonest(self, now: float) -> float:
        """Seconds until a peer that is being left alone may be dialled again."""
        return min((when - now for when in self._not_before.values() if when > now), default=math.inf)

    def failing(self, peer: str) -> bool:
        return peer in self._failures

    def succeeded(self, peer: str, now: float) -> None:
        self._mixed[peer] = now
        self._failures.pop(peer, None)
        self._not_before.pop(peer, None)

    def defer(self, peer: str, seconds: float, now: float) -> None:
        self._not_before[peer] = now + seconds * self._rng.uniform(0.5, 1.5)

    def failed(self, peer: str, now: float) -> None:
        count = self._failures[peer] = min(self._failures.get(peer, -1) + 1, 10)
        self.defer(peer, min(_FIRST_RETRY_SECONDS * 2**count, _LAST_RETRY_SECONDS), now)

    def keep_only(self, peers: frozenset[str]) -> None:
        for table in (self._mixed, self._not_before, self._failures):
            for peer in table.keys() - peers:
                del table[peer]
