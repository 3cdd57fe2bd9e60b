"""The member table: the newest known row of every other process, and how long each has been silent."""

from __future__ import annotations

import math
from array import array
from typing import Any, Iterator

import numpy as np
from msgspec.structs import replace

from gossipfl.protocol.digests import AGE_SECONDS, DIGEST, checksum_of, key_of
from gossipfl.protocol.messages import MAX_MEMBERS, Sighting
from gossipfl.protocol.records import Member, State
from gossipfl.weights.tensor_bytes import Array

SWAP_SECONDS = 1.0
DEAD_SECONDS = 8.0  # of silence: several swaps lost in a row, and still quick enough for a finish
FORGET_SECONDS = 600.0
MAX_SMALL_ROWS = 24  # a larger table travels as digests
_GONE_SECONDS = 30.0  # after this, a row no longer counts towards the size of the fleet
_RENEWED_ROWS = 4  # at each swap of digests, for figures such as speed and accuracy


def dead_after(members: int) -> float:
    """News takes about log2(n) swaps to cross the fleet, so a large one allows longer silences."""
    return max(DEAD_SECONDS, (3 + math.log2(max(members, 1))) * SWAP_SECONDS)


class MemberTable:
    """Kept in columns, so that a thousand digests are merged by a few array operations."""

    def __init__(self, our_id: str) -> None:
        self.changes = 0  # rises whenever an answer might
        self._our_id = our_id
        self._places: dict[str, int] = {}
        self._rows: list[Member] = []
        self._keys, self._counters, self._checksums = array("Q"), array("Q"), array("Q")
        self._beats, self._trained = array("Q"), array("Q")  # a row's own, or those of a newer digest
        self._heard = array("d")
        self._silent_from = array("d")  # later than `_heard` by our own stalls; NaN for a node that has left
        self._gone = 0
        self._order: Array | None = None  # by key

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def large(self) -> bool:
        return len(self._rows) > MAX_SMALL_ROWS

    def merge(self, member: Member, age: float, now: float) -> bool:
        """Returns whether the row was news."""
        if member.id == self._our_id or age > FORGET_SECONDS:
            return False
        at = self._places.get(member.id)
        if at is None:
            if len(self._rows) >= MAX_MEMBERS:
                return False
            at = self._append(member, now - age)
        elif member.counter <= self._counters[at]:
            return False
        self._rows[at], self._counters[at], self._checksums[at] = member, member.counter, 0
        if member.counter >= self._beats[at]:
            self._beats[at], self._trained[at] = member.counter, member.trained
            self._heard[at] = max(self._heard[at], now - age)
        left = member.state is State.LEFT
        self._silent_from[at] = math.nan if left else max(self._heard[at], self._silent_from[at])
        self.changes += 1
        return True

    def excuse(self, seconds: float) -> None:
        """We were not listening for this long, which says nothing about the others."""
        _view(self._silent_from)[:] += seconds
        self.changes += 1

    def forget_old(self, now: float) -> None:
        silences = now - np.fmax(_view(self._heard), _view(self._silent_from))
        kept = silences <= FORGET_SECONDS
        gone = int(np.count_nonzero(silences[kept] > _GONE_SECONDS))
        if gone != self._gone:
            self._gone, self.changes = gone, self.changes + 1
        if not kept.all():
            self._rows = [row for row, keep in zip(self._rows, kept) if keep]
            self._places = {row.id: at for at, row in enumerate(self._rows)}
            for column in self._columns():
                column[:] = array(column.typecode, _view(column)[kept].tolist())
            self._order, self.changes = None, self.changes + 1

    def sightings(self, now: float) -> list[Sighting]:
        """Each row with its newest counter, which is how a reader without digests knows that it is live."""
        return [
            Sighting(row if beat == row.counter else replace(row, counter=beat, trained=trained), now - heard)
            for row, beat, trained, heard in zip(self._rows, self._beats, self._trained, self._heard)
        ]

    def heard_at(self, member_id: str) -> float:
        """When the member was last known to be running."""
        at = self._places.get(member_id)
        return -math.inf if at is None else self._heard[at]

    def everyone(self) -> list[Member]:
        return list(self._rows)

    def trained(self) -> Iterator[tuple[Member, int]]:
        return zip(self._rows, self._trained)

    def live(self, now: float) -> list[Member]:
        return self._silent_for(-math.inf, self._limit(), now)

    def suspect(self, now: float) -> list[Member]:
        """Live, but silent for long enough to be worth asking directly."""
        return self._silent_for(self._limit() / 2, self._limit(), now)

    def dead(self, now: float) -> list[Member]:
        return self._silent_for(self._limit(), math.inf, now)

    def next_death(self, now: float) -> float:
        """When a live node will count as dead, if nothing more is heard."""
        limit = self._limit()
        return min((since for since in self._silent_from if now - since <= limit), default=math.inf) + limit

    # Digests

    def digests(self, now: float) -> bytes:
        order = self._by_key()
        digests = np.empty(len(order), DIGEST)
        digests["key"], digests["checksum"] = _view(self._keys)[order], self._all_checksums()[order]
        digests["beat"], digests["row"] = _view(self._beats)[order], _view(self._counters)[order]
        digests["trained"] = _view(self._trained)[order]
        digests["age"] = np.ceil((now - _view(self._heard)[order]) / AGE_SECONDS).clip(0, 2**16 - 1)
        return digests.tobytes()

    def compare(self, digests: Array, sender: str, now: float) -> list[Sighting]:
        """Takes the news in a peer's digests, and returns the rows that it lacks."""
        if not self._rows:
            return []
        order, keys, beats, heard = self._by_key(), _view(self._keys), _view(self._beats), _view(self._heard)
        at = order[np.searchsorted(keys[order], digests["key"]).clip(max=len(order) - 1)]
        known = np.flatnonzero(keys[at] == digests["key"])
        at, their_beats = at[known], digests["beat"][known]
        alike = self._all_checksums()[at] == digests["checksum"][known]

        lacking, behind = np.ones(len(order), bool), np.zeros(len(order), np.int32)
        lacking[at] = ~alike & (their_beats < beats[at])
        behind[at] = (_view(self._counters)[at].astype(np.uint32) - digests["row"][known]).view(np.int32)
        stalest = np.argpartition(-behind, min(_RENEWED_ROWS, len(order)) - 1)[:_RENEWED_ROWS]
        lacking[stalest] |= behind[stalest] > 0

        news = alike & (their_beats > beats[at])
        at, known = at[news], known[news]
        beats[at], _view(self._trained)[at] = their_beats[news], digests["trained"][known]
        heard[at] = np.maximum(heard[at], now - digests["age"][known] * AGE_SECONDS)
        _view(self._silent_from)[at] = np.maximum(_view(self._silent_from)[at], heard[at])
        self.changes += 1

        wanted = np.flatnonzero(lacking & (now - heard <= FORGET_SECONDS)).tolist()
        return [Sighting(self._rows[i], now - self._heard[i]) for i in wanted if self._rows[i].id != sender]

    def _all_checksums(self) -> Array:
        checksums = _view(self._checksums)
        for at in np.flatnonzero(checksums == 0).tolist():
            self._checksums[at] = checksum_of(self._rows[at])
        return checksums

    def _by_key(self) -> Array:
        if self._order is None:
            self._order = np.argsort(_view(self._keys), kind="stable")
        return self._order

    def _append(self, member: Member, heard: float) -> int:
        at = self._places[member.id] = len(self._rows)
        self._rows.append(member)
        for column in self._columns():
            column.append(0)
        self._keys[at], self._heard[at], self._silent_from[at] = key_of(member.id), heard, heard
        self._order = None
        return at

    def _columns(self) -> tuple[Any, ...]:
        counts = (self._keys, self._counters, self._checksums, self._beats, self._trained)
        return (*counts, self._heard, self._silent_from)

    def _limit(self) -> float:
        return dead_after(len(self._rows) - self._gone + 1)

    def _silent_for(self, above: float, up_to: float, now: float) -> list[Member]:
        return [row for row, since in zip(self._rows, self._silent_from) if above < now - since <= up_to]


def _view(column: Any) -> Array:
    """A column cannot grow while such a view exists, so none is kept."""
    return np.asarray(column)
