"""Keeping the fleet connected where not every node can call every other.

A node takes its ring neighbours from among those that it can call. That leaves out a lone bridge between two
rooms. So while any node is cut off, each row lists its node's links, and a node that can call into another
part of that graph adds a link to it.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, Sequence

from gossipfl.protocol.activity import SHORT_ID
from gossipfl.protocol.neighbours import MAX_NEIGHBOURS, neighbours
from gossipfl.protocol.records import MAX_LINKS, Member


class Reach:
    """What our own calls have shown of each live peer."""

    def __init__(self, our_id: str) -> None:
        self.reached: set[str] = set()  # the last call got through
        self.blocked: frozenset[str] = frozenset()  # it failed, though the peer has been running since
        self.links: tuple[str, ...] = ()
        self._our_id = our_id
        self._failed_at: dict[str, float] = {}
        self._bridges: list[str] = []

    def connected(self, peer: str) -> None:
        self.reached.add(peer)
        if self._failed_at.pop(peer, None) is not None:
            self.blocked -= {peer}

    def failed(self, peer: str, now: float) -> None:
        self.reached.discard(peer)
        self._failed_at.setdefault(peer, now)

    def update(self, live: Sequence[Member], heard_at: Callable[[str], float]) -> None:
        ids = {member.id for member in live}
        self.reached &= ids
        self._failed_at = {peer: at for peer, at in self._failed_at.items() if peer in ids}
        self.blocked = frozenset(peer for peer, at in self._failed_at.items() if heard_at(peer) > at)
        if not (self.blocked or any(member.cut_off for member in live)):
            self.links, self._bridges = (), []
            return
        ring = neighbours(self._our_id, ids - self.blocked) & self.reached
        self._bridges = [peer for peer in self._bridges if peer in self.reached]
        joined = hops(self._our_id, [short(peer) for peer in (*ring, *self._bridges)], live)
        # A peer that has not yet heard of the cut lists no links, which says nothing.
        apart = [
            m.id
            for m in live
            if m.id in self.reached and short(m.id) not in joined and (m.links or m.cut_off)
        ]
        self._bridges = [*self._bridges, *sorted(apart)[:1]][MAX_NEIGHBOURS - MAX_LINKS :]
        self.links = tuple(sorted({short(peer) for peer in (*ring, *self._bridges)}))


def short(member_id: str) -> str:
    return member_id[:SHORT_ID]


def linked(a: Member, b: Member) -> bool:
    return short(a.id) in b.links or short(b.id) in a.links


def hops(our_id: str, our_links: Sequence[str], live: Sequence[Member]) -> dict[str, int]:
    """By short id, how many links away each node is that any chain of them leads to."""
    graph, present = defaultdict(set), {short(our_id), *(short(member.id) for member in live)}
    for node, links in ((our_id, our_links), *((member.id, member.links) for member in live)):
        for other in present.intersection(links):
            graph[short(node)].add(other)
            graph[other].add(short(node))
    found, queue = {short(our_id): 0}, [short(our_id)]
    for node in queue:
        for other in graph[node] - found.keys():
            found[other] = found[node] + 1
            queue.append(other)
    return found
