"""Which of our links have carried their closing exchanges.

A low-rank exchange leaves what lies outside its bases unmixed, and a slow link may never have afforded a
dense one. So each node says in its row whether a link of its own still owes some, and the result waits.
"""

from __future__ import annotations

from collections import Counter
from typing import Callable

from gossipfl.node.exchange.slots import Slots
from gossipfl.protocol import finish
from gossipfl.protocol.handshake import Intent
from gossipfl.protocol.neighbours import Partners
from gossipfl.protocol.roster import Roster


class ClosingLinks:
    """Counts the dense exchanges with each peer since all training ended."""

    def __init__(self, clock: Callable[[], float], slots: Slots, partners: Partners, timeout: float) -> None:
        self._clock, self._slots, self._partners, self._timeout = clock, slots, partners, timeout
        self._counts: Counter[str] = Counter()
        self._owing: set[str] = set()
        self._wanted = 0
        self._advanced_at: float | None = None  # when the closing began, or an owed exchange last ended

    def note_dense(self, peer: str) -> bool:
        """Returns whether that was the last one owed."""
        self._counts[peer] += 1
        if self._advanced_at is None or peer not in self._owing:
            return False
        self._advanced_at = self._clock()
        return all(self._counts[each] >= self._wanted for each in self._owing)

    def may_rest(self, peer: str) -> bool:
        """Whether that link has done all that a publisher could ask, and would only crowd the slower ones."""
        return self._counts[peer] >= max(self._wanted, finish.closing_exchanges(1, work_missing=True))

    def update(self, roster: Roster, *, closing: bool) -> bool:
        """Returns whether any link owes exchanges. Not if those all fail, or lie idle for the timeout."""
        now = self._clock()
        if not closing:
            self._counts, self._advanced_at = Counter(), None
            return bool(roster.neighbours())
        self._advanced_at = now if self._advanced_at is None else self._advanced_at
        self._wanted = finish.exchanges_per_link(roster.depth())
        self._owing = {each.id for each in roster.neighbours() if self._counts[each.id] < self._wanted}
        if any(slot.agreed and slot.peer in self._owing for slot in self._slots.all(Intent.MIX)):
            return True
        return now < self._advanced_at + self._timeout and not all(map(self._partners.failing, self._owing))
