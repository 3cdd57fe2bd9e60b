"""The exchanges that a node is in: at most one with each peer."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Callable, Iterator

from gossipfl.net.transport import Channel
from gossipfl.protocol.handshake import Intent
from gossipfl.protocol.link_times import LinkTimes

_MAX_OPEN = 4
_ROOM_PART = 0.75  # of how far a node may still move, for one exchange of several
_LEAST_ROOM = 0.05


@dataclass
class Slot:
    """One exchange, from the first word of its handshake."""

    peer: str
    channel: Channel
    since: float
    cpu_before: float
    intent: Intent  # as planned, until the handshake is over
    max_share: float
    large: bool  # as a mix, it needs so much memory that there is room for only one
    agreed: bool = False

    def agree(self, intent: Intent) -> None:
        self.intent, self.agreed = intent, True


class Slots:
    """Decides whether another exchange may begin. All open ones together pull by one whole gap at most."""

    def __init__(self, clock: Callable[[], float], running_time: Callable[[], float]) -> None:
        self.whole_model_seconds = 0.0  # spent on giving and taking, so far
        self._clock, self._running_time = clock, running_time
        self._open: dict[str, Slot] = {}
        self._times: dict[str, LinkTimes] = {}
        self._closed = asyncio.Event()  # set and replaced whenever an exchange ends

    def get(self, peer: str) -> Slot | None:
        return self._open.get(peer)

    def all(self, *intents: Intent) -> list[Slot]:
        return [slot for slot in self._open.values() if not intents or slot.intent in intents]

    def times(self, peer: str) -> LinkTimes:
        if peer not in self._times:
            self._times[peer] = LinkTimes(self._clock())
        return self._times[peer]

    def keep_only(self, peers: frozenset[str]) -> None:
        self._times = {peer: times for peer, times in self._times.items() if peer in peers}

    def admit(self, peer: str, intent: Intent, step_seconds: float, *, large: bool, moves_us: bool) -> bool:
        """Our own unanswered call to that peer does not count."""
        others = [slot for slot in self._open.values() if slot.peer != peer]
        if len(others) >= _MAX_OPEN or any(slot.intent is Intent.TAKE for slot in others):
            return False
        if intent is Intent.TAKE:  # it ends the mixes, and waits for no slow peer to be given a model
            return True
        if large and any(slot.large and slot.intent is Intent.MIX for slot in others):
            return False
        if intent is Intent.MIX and not moves_us:  # a follower's takes no room, and paces itself
            return True
        if intent is Intent.MIX and self._room(peer) < _LEAST_ROOM:
            return False
        times, now = self.times(peer), self._clock()
        seconds = (max(now - slot.since, self.times(slot.peer).last) for slot in others)
        return sum(not times.may_overlap(each, step_seconds) for each in seconds) < times.at_once

    def max_share(self, peer: str, share: float, *, only_link: bool) -> float:
        """For an exchange that is expected to move us by `share`. It leaves room for the next."""
        room = self._room(peer)
        return room if only_link else min(1.1 * share, _ROOM_PART * room)

    @contextlib.contextmanager
    def occupy(self, slot: Slot) -> Iterator[Slot]:
        self._open[slot.peer], began = slot, self._running_time()
        try:
            yield slot
        finally:
            if self._open.get(slot.peer) is slot:
                del self._open[slot.peer]
            if slot.agreed and slot.intent in (Intent.TAKE, Intent.GIVE):
                self.whole_model_seconds += self._running_time() - began
            self._closed.set()
            self._closed = asyncio.Event()

    async def until_closed(self, slots: list[Slot]) -> None:
        while any(self._open.get(slot.peer) is slot for slot in slots):
            await self._closed.wait()

    async def until_any_closes(self, seconds: float) -> None:
        closed = self._closed
        timer = asyncio.get_running_loop().call_later(seconds, self._wake, closed)
        try:
            await closed.wait()
        finally:
            timer.cancel()

    def _wake(self, closed: asyncio.Event) -> None:
        if closed is self._closed:
            closed.set()
            self._closed = asyncio.Event()

    def _room(self, peer: str) -> float:
        return max(1 - sum(slot.max_share for slot in self.all(Intent.MIX) if slot.peer != peer), 0.0)
