"""The member table: the newest known row of every other process, and how long each has been silent."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gossipfl.protocol.messages import MAX_MEMBERS, Sighting
from gossipfl.protocol.records import Member, State

SWAP_SECONDS = 1.0
DEAD_SECONDS = 8.0  # of silence: several swaps lost in a row, and still quick enough for a finish
FORGET_SECONDS = 600.0


def dead_after(members: int) -> float:
    """News takes about log2(n) swaps to cross the fleet, so a large one allows longer silences."""
    return max(DEAD_SECONDS, (3 + math.log2(max(members, 1))) * SWAP_SECONDS)


@dataclass
class _Entry:
    member: Member
    heard: float


class MemberTable:
    def __init__(self, our_id: str) -> None:
        self._our_id = our_id
        self._entries: dict[str, _Entry] = {}

    def merge(self, member: Member, age: float, now: float) -> bool:
        """Returns whether the row was news."""
        if member.id == self._our_id or age > FORGET_SECONDS:
            return False
        entry = self._entries.get(member.id)
        if entry is None:
            if len(self._entries) >= MAX_MEMBERS:
                return False
            self._entries[member.id] = _Entry(member, now - age)
            return True
        if member.counter <= entry.member.counter:
            return False
        entry.member, entry.heard = member, max(entry.heard, now - age)
        return True

    def forget_old(self, now: float) -> None:
        self._entries = {key: e for key, e in self._entries.items() if now - e.heard <= FORGET_SECONDS}

    def sightings(self, now: float) -> list[Sighting]:
        return [Sighting(entry.member, now - entry.heard) for entry in self._entries.values()]

    def everyone(self) -> list[Member]:
        return [entry.member for entry in self._entries.values()]

    def live(self, now: float) -> list[Member]:
        return self._silent_for(-math.inf, self._limit(), now)

    def suspect(self, now: float) -> list[Member]:
        """Live, but silent for long enough to be worth asking directly."""
        return self._silent_for(self._limit() / 2, self._limit(), now)

    def dead(self, now: float) -> list[Member]:
        return self._silent_for(self._limit(), math.inf, now)

    def _limit(self) -> float:
        return dead_after(len(self._entries) + 1)

    def _silent_for(self, above: float, up_to: float, now: float) -> list[Member]:
        return [
            entry.member
            for entry in self._entries.values()
            if above < now - entry.heard <= up_to and entry.member.state is not State.LEFT
        ]
