"""Answering peers. Nothing here is reached without a certificate signed by the fleet's authority."""

from __future__ import annotations

import contextlib
import re
from http import HTTPStatus
from typing import Callable, Collection

from aiohttp import web

from gossipfl.errors import PeerError
from gossipfl.net import limits
from gossipfl.net.channel import MAX_FRAME_BYTES, PATH, VERSION_HEADER, SocketChannel, TrafficMeter
from gossipfl.net.client import IDLE_SECONDS
from gossipfl.net.identity import REVOKED, Identity, key_mismatch_message, version_mismatch_message
from gossipfl.net.listener import TlsListener
from gossipfl.net.tls import device_of
from gossipfl.net.transport import Endpoint, Handler
from gossipfl.protocol.messages import MAX_MESSAGE_BYTES, VERSION


class Server:
    """Accepts peers' WebSocket connections, and passes each conversation to the handler."""

    def __init__(
        self,
        identity: Identity,
        meter: TrafficMeter,
        timeout: float,
        handler: Handler,
        on_inbound: Callable[[str, Endpoint], None],
        on_incompatible: Callable[[str], None],
    ) -> None:
        self._identity = identity
        self._meter = meter
        self._timeout = timeout
        self._handler = handler
        self._on_inbound = on_inbound
        self._on_incompatible = on_incompatible
        self._http = web.Server(self._accept, access_log=None)
        self.listener = TlsListener(self._http, identity.credentials.server)
        self._channels: set[SocketChannel] = set()
        self._revoked: Collection[str] = ()
        self._idle: dict[SocketChannel, None] = {}  # between two conversations; the longest so first
        self._conversations = limits.RateLimiter(
            limits.CONVERSATIONS_PER_SECOND, limits.CONVERSATIONS_PER_SECOND
        )
        identity.credentials.on_key_mismatch(
            lambda: on_incompatible(key_mismatch_message("A node that dialled this one"))
        )

    def abort_connections(self, gone: Collection[str]) -> None:
        for channel in self._channels:
            channel.abort_if_using(gone)

    def shut_out(self, revoked: Collection[str]) -> None:
        self._revoked = revoked
        for channel in self._channels:
            if channel.device in revoked:
                channel.abort(REVOKED)

    async def close(self) -> None:
        await self.listener.close()
        for channel in self._channels:
            channel.abort("this node is leaving")
        self._http.pre_shutdown()
        await self._http.shutdown(0.5)

    async def _accept(self, request: web.BaseRequest) -> web.StreamResponse:
        query, headers = request.query, {VERSION_HEADER: str(VERSION)}
        certificate = request.get_extra_info("peercert")
        if not certificate or device_of(certificate) in self._revoked:
            refusal = web.Response(status=HTTPStatus.UNAUTHORIZED)
            refusal.force_close()
            return refusal
        if request.path != PATH:
            return web.Response(status=HTTPStatus.NOT_FOUND)
        version = request.headers.get(VERSION_HEADER, "?")
        if version != str(VERSION):
            self._on_incompatible(version_mismatch_message(f"The node at {request.remote}", version))
            return web.Response(status=HTTPStatus.UPGRADE_REQUIRED, headers=headers)
        if query.get("from") == self._identity.id or query.get("to") not in ("", self._identity.id):
            return web.Response(status=HTTPStatus.CONFLICT)
        if query.get("fleet") != self._identity.fleet:
            return web.Response(status=HTTPStatus.FORBIDDEN)
        if not self._make_room():
            return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE)
        caller, port = query.get("from", ""), query.get("port", "")
        if request.remote and re.fullmatch("[0-9a-f]{1,64} [1-9][0-9]{0,4}", f"{caller} {port}"):
            self._on_inbound(caller, Endpoint(request.remote, int(port)))

        websocket = web.WebSocketResponse(
            timeout=0.5, max_msg_size=MAX_FRAME_BYTES, compress=False, autoping=False
        )
        try:
            await websocket.prepare(request)
        except OSError:
            return web.Response()  # the dialler has gone
        channel = SocketChannel(websocket, self._meter, self._timeout)
        if channel.usable:
            self.listener.mark_authenticated(websocket.get_extra_info("socket").fileno())
        self._channels.add(channel)
        if channel.device in self._revoked:  # meanwhile
            channel.abort(REVOKED)
        try:
            with contextlib.suppress(PeerError):
                while True:
                    await self._serve_conversation(channel)
        finally:
            self._channels.discard(channel)
            self._idle.pop(channel, None)
            await channel.close()
        return websocket

    async def _serve_conversation(self, channel: SocketChannel) -> None:
        self._idle[channel] = None
        # Longer than the dialler keeps an idle connection, so that it never reuses a closed one.
        opening = await channel.receive(MAX_MESSAGE_BYTES, 2 * IDLE_SECONDS)
        self._idle.pop(channel, None)
        await self._conversations.acquire()
        await self._handler(channel, opening)

    def _make_room(self) -> bool:
        if len(self._channels) >= limits.MAX_CONNECTIONS and self._idle:
            longest = next(iter(self._idle))
            del self._idle[longest]
            self._channels.discard(longest)
            longest.abort("another connection needs its place")
        return len(self._channels) < limits.MAX_CONNECTIONS
