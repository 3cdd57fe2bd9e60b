"""Dialling peers. Connections are kept for reuse: a TLS handshake costs more than a small exchange."""

from __future__ import annotations

import asyncio
import contextlib
import ssl
from http import HTTPStatus
from typing import AsyncIterator, Callable, Collection, NamedTuple

import aiohttp

from gossipfl.errors import PeerError
from gossipfl.net import limits
from gossipfl.net.channel import MAX_FRAME_BYTES, PATH, VERSION_HEADER, SocketChannel, TrafficMeter
from gossipfl.net.identity import REVOKED, Identity, key_mismatch_message, version_mismatch_message
from gossipfl.net.resolver import Resolver, connection_error, is_address
from gossipfl.net.transport import HANDSHAKE_SECONDS, Endpoint, RefusedError, Target
from gossipfl.protocol.messages import MAX_MEMBERS, VERSION

IDLE_SECONDS = 30.0
_MAX_IDLE = 16
_STAGGER_SECONDS = 0.2  # head start of each address over the next


class _IdleConnection(NamedTuple):
    """An open connection in the pool."""

    target: Target
    since: float
    channel: SocketChannel


class Client:
    """The Transport over real sockets, with a pool of idle connections."""

    def __init__(self, identity: Identity, meter: TrafficMeter, timeout: float) -> None:
        self.port = 0  # where this node listens, if it does
        self.look_up = Resolver().look_up
        self._identity = identity
        self._meter = meter
        self._timeout = timeout
        connector = aiohttp.TCPConnector(limit=0, ssl=identity.credentials.client)
        self._session = aiohttp.ClientSession(
            connector=connector, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
        )
        self._idle: list[_IdleConnection] = []  # the most recently used last
        self._routes: dict[str, Endpoint] = {}
        self._in_use: set[SocketChannel] = set()
        self._connecting = 0
        self._revoked: Collection[str] = ()

    @contextlib.asynccontextmanager
    async def open(self, target: Target) -> AsyncIterator[SocketChannel]:
        channel = self._reuse(target) or await self._connect(target)
        self._in_use.add(channel)
        try:
            if channel.device in self._revoked:
                raise PeerError(REVOKED)
            yield channel
        except BaseException:
            await channel.close()
            if channel.stalled:  # what cut this one off, such as a NAT that forgot it, has cut off the others
                await self._close_idle(lambda idle: idle.target.id == target.id)
            raise
        finally:
            self._in_use.discard(channel)
        now = asyncio.get_running_loop().time()
        self._idle.append(_IdleConnection(target, now, channel))
        surplus = self._idle[:-_MAX_IDLE]
        await self._close_idle(lambda idle: idle in surplus or not _reusable(idle, now))

    def abort_connections(self, gone: Collection[str]) -> None:
        for channel in (*self._in_use, *(idle.channel for idle in self._idle)):
            channel.abort_if_using(gone)

    def shut_out(self, revoked: Collection[str]) -> None:
        self._revoked = revoked
        for channel in (*self._in_use, *(idle.channel for idle in self._idle)):
            if channel.device in revoked:
                channel.abort(REVOKED)

    def set_own_port(self, port: int) -> None:
        self.port = port

    def remember(self, peer: str, endpoint: Endpoint) -> None:
        self._routes.pop(peer, None)
        self._routes[peer] = endpoint
        if len(self._routes) > MAX_MEMBERS:
            del self._routes[next(iter(self._routes))]

    async def close(self) -> None:
        await self._close_idle(lambda _: True)
        await self._session.close()

    def _reuse(self, target: Target) -> SocketChannel | None:
        """An idle connection to the target, unless its addresses have changed since."""
        now = asyncio.get_running_loop().time()
        for idle in reversed(self._idle):
            if idle.target == target and _reusable(idle, now):
                self._idle.remove(idle)
                return idle.channel
        return None

    async def _close_idle(self, unwanted: Callable[[_IdleConnection], bool]) -> None:
        while idle := next(filter(unwanted, self._idle), None):
            self._idle.remove(idle)
            await idle.channel.close()

    async def _connect(self, target: Target) -> SocketChannel:
        """Races the addresses, as in Happy Eyeballs: a VPN's or a stale one may drop packets for seconds."""
        known = [self._routes[target.id]] if target.id in self._routes else []
        given = await self._addresses(target)
        attempts = [
            asyncio.ensure_future(self._attempt(target.id, endpoint, index * _STAGGER_SECONDS))
            for index, endpoint in enumerate(dict.fromkeys([*known, *given]))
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

    async def _addresses(self, target: Target) -> list[Endpoint]:
        found = []
        for each in target.endpoints:
            if is_address(each.host):
                found.append(each)
            elif not target.id:  # only our user may name a host; what a peer advertises is never looked up
                try:
                    resolved = await asyncio.wait_for(self.look_up(each), HANDSHAKE_SECONDS)
                except asyncio.TimeoutError:
                    raise PeerError(f"the name server did not answer for {each.host}") from None
                found += resolved[: limits.MAX_NAME_DIALS]
        return found

    async def _attempt(self, peer: str, endpoint: Endpoint, delay: float) -> SocketChannel:
        await asyncio.sleep(delay)
        if self._connecting + len(self._in_use) >= limits.MAX_DIALS:
            raise PeerError(f"this node has {limits.MAX_DIALS} calls open already")
        identity = self._identity
        self._connecting += 1
        try:
            connecting = self._session.ws_connect(
                f"wss://{endpoint}{PATH}",
                params={"fleet": identity.fleet, "from": identity.id, "port": str(self.port), "to": peer},
                headers={VERSION_HEADER: str(VERSION)},
                max_msg_size=MAX_FRAME_BYTES,
                autoping=False,
            )
            websocket = await asyncio.wait_for(connecting, HANDSHAKE_SECONDS)
        except aiohttp.WSServerHandshakeError as error:
            raise _handshake_error(f"The node at {endpoint}", error) from None
        except (aiohttp.ClientConnectorCertificateError, ssl.SSLCertVerificationError):
            raise RefusedError(key_mismatch_message(f"The node at {endpoint}")) from None
        except asyncio.TimeoutError:
            raise PeerError(f"{endpoint} did not answer") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise connection_error(endpoint, error) from None
        finally:
            self._connecting -= 1
        if peer:
            self.remember(peer, endpoint)
        return SocketChannel(websocket, self._meter, self._timeout)


def _reusable(idle: _IdleConnection, now: float) -> bool:
    return bool(idle.target.id) and idle.channel.usable and now - idle.since < IDLE_SECONDS


def _handshake_error(who: str, error: aiohttp.WSServerHandshakeError) -> PeerError:
    if error.status == HTTPStatus.UPGRADE_REQUIRED:
        version = error.headers.get(VERSION_HEADER, "?") if error.headers else "?"
        return RefusedError(version_mismatch_message(who, version))
    if error.status == HTTPStatus.UNAUTHORIZED:
        return RefusedError(f"{who} says that this device key is revoked. Invite it under another name.")
    if error.status == HTTPStatus.FORBIDDEN:
        return RefusedError(f"{who} holds our key but is in a fleet of another name. Use one --name on both.")
    if error.status == HTTPStatus.SERVICE_UNAVAILABLE:
        return PeerError("it has too many connections")
    return PeerError("another node answers at its address")
