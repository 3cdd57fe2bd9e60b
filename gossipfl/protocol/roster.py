"""The live members, grouped by what they are to us."""

from __future__ import annotations

from typing import Iterable

from gossipfl.protocol import links
from gossipfl.protocol.handshake import Intent, may_move, plan
from gossipfl.protocol.members import MemberTable
from gossipfl.protocol.neighbours import neighbours
from gossipfl.protocol.records import Member
from gossipfl.protocol.suspicion import excluded

_LAG_SECONDS = 0.002  # for each row of a large table, so that going through it takes a fixed share of time


class Roster:
    """Made once, and kept for as long as it `is_current`. Its lists are shared, and must not be changed."""

    def __init__(
        self, me: Member, table: MemberTable, now: float, blocked: frozenset[str] = frozenset()
    ) -> None:
        """`blocked` are the live nodes that we cannot call."""
        self.excluded = excluded(me, [member for member in table.everyone() if member.set_aside])
        self.live = table.live(now)
        self.live_ids = frozenset([member.id for member in self.live])
        self.blocked, self._me = blocked, me
        self.partly_linked = me.cut_off or any(member.cut_off for member in self.live)
        self.trusted = [member for member in self.live if member.id not in self.excluded]
        self.peers = [member for member in self.trusted if member.layout and member.layout == me.layout]
        self.supplier_near = any(each.lineage.supplied for each in self.peers) or not all(
            each.layout for each in self.live
        )
        self.same_lineage = [member for member in self.peers if member.lineage == me.lineage]
        self.mixing = [member for member in self.same_lineage if member.mixes]
        # A peer of another lineage will soon share our model, so it already counts for our weight.
        one_lineage = len(self.same_lineage) == len(self.peers)
        self.weight_peers = self.mixing if one_lineage else [member for member in self.peers if member.mixes]
        self._cache_key, self._table, self._changes = _cache_key(me), table, table.changes
        self._made, self.next_death = now, table.next_death(now)
        self.rows, self.large, self.trained = len(table), table.large, list(table.trained())
        self.lag = self.rows * _LAG_SECONDS if self.large else 0.0  # how far it may be behind the table
        self._neighbours: list[Member] | None = None
        self._moves: list[tuple[Member, Intent]] | None = None

    def is_current(self, me: Member, now: float) -> bool:
        unchanged = self._table.changes == self._changes and self._made <= now < self.next_death
        return (unchanged or 0 <= now - self._made < self.lag) and _cache_key(me) == self._cache_key

    def callable(self, members: Iterable[Member]) -> list[Member]:
        return [member for member in members if member.id not in self.blocked]

    def neighbours(self) -> list[Member]:
        """Those that we call to mix, and those that have to call us. With none, those that we would call."""
        if self._neighbours is None:
            me, ids = self._me, {member.id for member in self.mixing}
            ring = neighbours(me.id, ids - self.blocked or ids)
            self._neighbours = [
                member for member in self.mixing if member.id in ring or links.linked(me, member)
            ]
        return self._neighbours

    def depth(self) -> int:
        """How many links away the furthest node is, where not all can call each other; otherwise 1."""
        return (
            max(1, *links.hops(self._me.id, self._me.links, self.live).values()) if self.partly_linked else 1
        )

    def planned(self, me: Member, intent: Intent) -> list[Member]:
        """The peers whose model we would TAKE, or to whom we would GIVE ours."""
        if self._moves is None or not self.lag:  # the plan also depends on our work, which keeps growing
            asked = (
                may_move(me, self.same_lineage) if len(self.same_lineage) == len(self.peers) else self.peers
            )
            self._moves = [(member, plan(me, member).intent) for member in asked]
        return [member for member, planned in self._moves if planned is intent]


def _cache_key(me: Member) -> tuple[object, ...]:
    return (
        me.state,
        me.layout,
        me.lineage,
        me.history,
        me.device,
        me.result,
        me.set_aside,
        me.cut_off,
        me.links,
        me.diverged,
        me.isolated,
        me.samples,
        me.epochs,
    )
