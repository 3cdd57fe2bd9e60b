"""The member table as this node sees it now, beside its own row."""

from __future__ import annotations

from typing import Callable

from gossipfl.protocol.links import Reach
from gossipfl.protocol.members import MemberTable
from gossipfl.protocol.messages import Sighting
from gossipfl.protocol.records import Member
from gossipfl.protocol.roster import Roster

_STALL_SECONDS = 1.0  # twice the time between the host's ticks


class Fleet:
    """What every part reads about the members. No one writes to `me`: it is built anew from its owners."""

    def __init__(
        self, our_id: str, table: MemberTable, clock: Callable[[], float], build_row: Callable[[], Member]
    ) -> None:
        self._stalled_seconds = 0.0  # for which this process has been suspended or blocked, so far
        self._table = table
        self.me = Member(our_id, "")  # as of the last `refresh`
        self._clock = clock
        self._build_row = build_row
        self._awake_at = clock()
        self._roster: Roster | None = None
        self._reach = Reach(our_id)

    def now(self) -> float:
        """The time, for judging the table. Our own stalls are first taken off every peer's silence."""
        now = self._clock()
        if now - self._awake_at > _STALL_SECONDS:
            stall = now - self._awake_at - _STALL_SECONDS / 2
            self._stalled_seconds += stall
            self._table.excuse(stall)
        self._awake_at = now
        return now

    def running_time(self) -> float:
        """A clock that stands still during our stalls, so that they count against no wait for a peer."""
        return self.now() - self._stalled_seconds

    def refresh(self) -> Member:
        """Has the host bring its run's progress up to date, and build our row and the trainer's `Status`.

        A part calls it before sending the row, and after a change that other parts must see at once.
        """
        self.me = self._build_row()
        return self.me

    def hear(self, member: Member) -> bool:
        """Takes a row from its own writer, and returns whether it was news."""
        return self._table.merge(member, 0.0, self.now())

    def note_call(self, peer: str, *, connected: bool) -> None:
        if connected:
            self._reach.connected(peer)
        else:
            self._reach.failed(peer, self.now())

    def has_reached(self, peer: str) -> bool:
        return peer in self._reach.reached

    def update_links(self) -> None:
        self._reach.update(self.roster().live, self._table.heard_at)

    def links(self) -> tuple[bool, tuple[str, ...]]:
        """`cut_off` and `links`, for our row."""
        return bool(self._reach.blocked), self._reach.links

    def live(self) -> list[Member]:
        """A new list, which unlike a large fleet's roster is never behind the table."""
        return self._table.live(self.now())

    def dead(self) -> list[Member]:
        return self._table.dead(self.now())

    def everyone(self) -> list[Member]:
        return self._table.everyone()

    def sightings(self) -> list[Sighting]:
        return self._table.sightings(self.now())

    def roster(self, me: Member | None = None) -> Roster:
        """`me` stands in for our row while that is being built."""
        me, now = me or self.me, self.now()
        roster, blocked = self._roster, self._reach.blocked
        if not (roster and roster.is_current(me, now) and roster.blocked == blocked):
            roster = self._roster = Roster(me, self._table, now, blocked)
        return roster
