"""Learning from each call whether a peer can be reached."""

from __future__ import annotations

import contextlib
from typing import AsyncIterator

from gossipfl.errors import PeerError
from gossipfl.net.transport import Channel, Endpoint, Target, Transport
from gossipfl.node.members.fleet import Fleet


class WatchedTransport:
    """A `Transport` that tells the `Fleet` which calls connect."""

    def __init__(self, transport: Transport, fleet: Fleet) -> None:
        self._transport, self._fleet = transport, fleet

    @contextlib.asynccontextmanager
    async def open(self, target: Target) -> AsyncIterator[Channel]:
        connected = False
        try:
            async with self._transport.open(target) as channel:
                connected = True
                self._fleet.note_call(target.id, connected=True)
                yield channel
        except PeerError:
            if not connected:
                self._fleet.note_call(target.id, connected=False)
            raise

    async def look_up(self, endpoint: Endpoint) -> list[Endpoint]:
        return await self._transport.look_up(endpoint)

    def remember(self, peer: str, endpoint: Endpoint) -> None:
        self._transport.remember(peer, endpoint)
        self._fleet.note_call(peer, connected=True)
