"""Dialling peers. Connections are kept for reuse: a TLS handshake costs more than a small exchange."""

from __future__ import annotations

import asyncio
import contextlib
import ssl
from http import HTTPStatus
from typing import AsyncIterator

import aiohttp

from gossipfl.errors import PeerError
from gossipfl.net.channel import MAX_FRAME_BYTES, Meter, SocketChannel
from gossipfl.net.identity import PATH, VERSION_HEADER, Identity, other_key, other_version
from gossipfl.net.transport import HANDSHAKE_SECONDS, Endpoint, RefusedError, Target
from gossipfl.protocol.messages import MAX_MEMBERS, VERSION

IDLE_SECONDS = 30.0
_MAX_IDLE = 16
_STAGGER_SECONDS = 0.2  # head start of each address over the next


class Client:
    def __init__(self, identity: Identity, meter: Meter, timeout: float) -> None:
        self.port = 0  # where this node listens, if it does
        self._identity = identity
        self._meter = meter
        self._timeout = timeout
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=identity.credentials.client), auto_decompress=False
        )
        self._idle: list[tuple[str, float, SocketChannel]] = []  # the most recently used last
        self._routes: dict[str, Endpoint] = {}

    @contextlib.asynccontextmanager
    async def open(self, target: Target) -> AsyncIterator[SocketChannel]:
        channel = self._reuse(target.id) or await self._connect(target)
        try:
            yield channel
        except BaseException:
            await channel.close()
            raise
        now = asyncio.get_running_loop().time()
        self._idle.append((target.id, now, channel))
        if not target.id or channel.failure:
            await self._idle.pop()[2].close()
        while self._idle and (len(self._idle) > _MAX_IDLE or now - self._idle[0][1] > IDLE_SECONDS):
            await self._idle.pop(0)[2].close()

    def remember(self, peer: str, endpoint: Endpoint) -> None:
        self._routes.pop(peer, None)
        self._routes[peer] = endpoint
        if len(self._routes) > MAX_MEMBERS:
            del self._routes[next(iter(self._routes))]

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop()[2].close()
        await self._session.close()

    def _reuse(self, peer: str) -> SocketChannel | None:
        now = asyncio.get_running_loop().time()
        for index, (holder, since, _) in reversed(list(enumerate(self._idle))):
            if holder == peer and now - since < IDLE_SECONDS:
                return self._idle.pop(index)[2]
        return None

    async def _connect(self, target: Target) -> SocketChannel:
        """Races the addresses: a VPN's or a stale one may swallow packets for seconds."""
        known = [self._routes[target.id]] if target.id in self._routes else []
        attempts = [
            asyncio.ensure_future(self._attempt(target.id, endpoint, place * _STAGGER_SECONDS))
            for place, endpoint in enumerate(dict.fromkeys([*known, *target.endpoints]))
        ]
        winner, failure = None, PeerError("it has no address")
        try:
            for attempt in asyncio.as_completed(attempts):
                try:
                    winner = await attempt
                    return winner
                except PeerError as error:
                    failure = failure if isinstance(failure, RefusedError) else error
            raise failure
        finally:
            for attempt in attempts:
                attempt.cancel()
            for outcome in await asyncio.gather(*attempts, return_exceptions=True):
                if isinstance(outcome, SocketChannel) and outcome is not winner:
                    await outcome.close()

    async def _attempt(self, peer: str, endpoint: Endpoint, delay: float) -> SocketChannel:
        await asyncio.sleep(delay)
        identity = self._identity
        try:
            connecting = self._session.ws_connect(
                f"wss://{endpoint}{PATH}",
                params={"fleet": identity.fleet, "from": identity.id, "port": str(self.port), "to": peer},
                headers={VERSION_HEADER: str(VERSION)},
                max_msg_size=MAX_FRAME_BYTES,
            )
            websocket = await asyncio.wait_for(connecting, HANDSHAKE_SECONDS)
        except aiohttp.WSServerHandshakeError as error:
            raise _refusal(f"The node at {endpoint}", error) from None
        except (aiohttp.ClientConnectorCertificateError, ssl.SSLCertVerificationError):
            raise RefusedError(other_key(f"The node at {endpoint}")) from None
        except asyncio.TimeoutError:
            raise PeerError(f"{endpoint} did not answer") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise PeerError(
                f"cannot connect to {endpoint} ({getattr(error, 'strerror', '') or error})"
            ) from None
        if peer:
            self.remember(peer, endpoint)
        return SocketChannel(websocket, self._meter, self._timeout)


def _refusal(who: str, error: aiohttp.WSServerHandshakeError) -> PeerError:
    if error.status == HTTPStatus.UPGRADE_REQUIRED:
        return RefusedError(
            other_version(who, error.headers.get(VERSION_HEADER, "?") if error.headers else "?")
        )
    if error.status == HTTPStatus.FORBIDDEN:
        return RefusedError(f"{who} holds our key but is in a fleet of another name. Use one --name on both.")
    return PeerError("another node answers at its address")
