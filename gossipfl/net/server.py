"""Answering peers. Nothing here is reached without a certificate signed by the fleet's authority."""

from __future__ import annotations

import contextlib
import os
import socket
from http import HTTPStatus
from typing import Callable

from aiohttp import web

from gossipfl.errors import PeerError
from gossipfl.net.channel import MAX_FRAME_BYTES, Meter, SocketChannel
from gossipfl.net.client import IDLE_SECONDS
from gossipfl.net.identity import PATH, VERSION_HEADER, Identity, other_key, other_version
from gossipfl.net.transport import Endpoint, Handler
from gossipfl.protocol.messages import MAX_MESSAGE_BYTES, VERSION
from gossipfl.store import forks


class Server:
    def __init__(
        self,
        identity: Identity,
        meter: Meter,
        timeout: float,
        handler: Handler,
        on_caller: Callable[[str, Endpoint], None],
        on_stranger: Callable[[str], None],
    ) -> None:
        self._identity = identity
        self._meter = meter
        self._timeout = timeout
        self._handler = handler
        self._on_caller = on_caller
        self._on_stranger = on_stranger
        self._runner = web.ServerRunner(web.Server(self._accept, access_log=None), shutdown_timeout=0.5)
        self._sites: dict[str, tuple[web.SockSite, os.stat_result]] = {}
        self._channels: set[SocketChannel] = set()
        identity.credentials.on_other_key(lambda: on_stranger(other_key("A node that dialled this one")))

    @property
    def hosts(self) -> set[str]:
        return set(self._sites)

    async def listen(self, host: str, port: int) -> int:
        """Returns the port. Raises OSError if it is taken."""
        listener = socket.create_server((host, port))
        file = os.fstat(listener.fileno())
        forks.withhold(file)
        if self._runner.server is None:
            await self._runner.setup()
        site = web.SockSite(self._runner, listener, ssl_context=self._identity.credentials.server)
        self._sites[host] = (site, file)
        await site.start()
        return int(listener.getsockname()[1])

    async def stop_listening(self, host: str) -> None:
        site, file = self._sites.pop(host)
        forks.release(file)
        await site.stop()

    async def close(self) -> None:
        for channel in self._channels:
            channel.abort("this node is leaving")
        for host in self.hosts:
            await self.stop_listening(host)
        if self._runner.server is not None:
            await self._runner.cleanup()

    async def _accept(self, request: web.BaseRequest) -> web.StreamResponse:
        query, headers = request.query, {VERSION_HEADER: str(VERSION)}
        if request.path != PATH:
            return web.Response(status=HTTPStatus.NOT_FOUND)
        version = request.headers.get(VERSION_HEADER, "?")
        if version != str(VERSION):
            self._on_stranger(other_version(f"The node at {request.remote}", version))
            return web.Response(status=HTTPStatus.UPGRADE_REQUIRED, headers=headers)
        if query.get("from") == self._identity.id or query.get("to") not in ("", self._identity.id):
            return web.Response(status=HTTPStatus.CONFLICT)
        if query.get("fleet") != self._identity.fleet:
            return web.Response(status=HTTPStatus.FORBIDDEN)
        with contextlib.suppress(ValueError, KeyError):
            if request.remote and int(query["port"]):
                self._on_caller(query["from"], Endpoint(request.remote, int(query["port"])))

        websocket = web.WebSocketResponse(timeout=0.5, max_msg_size=MAX_FRAME_BYTES, compress=False)
        try:
            await websocket.prepare(request)
        except OSError:
            return web.Response()  # the dialler has gone
        channel = SocketChannel(websocket, self._meter, self._timeout)
        self._channels.add(channel)
        try:
            with contextlib.suppress(PeerError):
                while True:
                    # Longer than the dialler keeps an idle connection, so that it never reuses a closed one.
                    await self._handler(channel, await channel.receive(MAX_MESSAGE_BYTES, 2 * IDLE_SECONDS))
        finally:
            self._channels.discard(channel)
            await channel.close()
        return websocket
