"""Who mixes with whom.

Every node orders the mixing nodes on the same two rings and takes those next to it. One ring keeps the
graph connected; the second, in an unrelated order, keeps paths short. A node that comes or goes changes only
the links near it, so the others keep their references.

Each neighbour costs a copy of the model, so with a large one a node has only one link on the second ring.
"""

from __future__ import annotations

import hashlib
import math
import random
from functools import lru_cache
from typing import Iterable, Sequence

from gossipfl.protocol.records import Member
from gossipfl.weights.layout import Layout

MAX_NEIGHBOURS = 4
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 8.0


def most_neighbours(layout: Layout) -> int:
    return MAX_NEIGHBOURS if layout.small else MAX_NEIGHBOURS - 1


def neighbours(our_id: str, others: Iterable[str], most: int = MAX_NEIGHBOURS) -> frozenset[str]:
    others = frozenset(others)
    return others if len(others) <= most else _graph(others | {our_id}, most)[our_id]


@lru_cache(maxsize=8)
def _graph(ids: frozenset[str], most: int) -> dict[str, frozenset[str]]:
    linked: dict[str, set[str]] = {key: set() for key in ids}
    for ring in "01":
        order = sorted(ids, key=lambda key: _place(ring + key))
        # Links are granted in an order that does not depend on who else is there.
        for a, b in sorted(zip(order, [*order[1:], order[0]]), key=lambda link: _place("".join(link))):
            if len(linked[a]) < most and len(linked[b]) < most:
                linked[a].add(b)
                linked[b].add(a)
    return {key: frozenset(others) for key, others in linked.items()}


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
