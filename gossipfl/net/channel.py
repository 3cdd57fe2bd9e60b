"""A Channel over a WebSocket.

A message travels in pieces, the first led by its length. So its size is checked before it is read, a timeout
means "no progress" rather than "too slow", and a bandwidth limit is smooth.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
from typing import Any, Collection, Iterator

import aiohttp

from gossipfl.errors import PeerError
from gossipfl.net import limits, tcp
from gossipfl.net.tls import device_of
from gossipfl.protocol.messages import MAX_MESSAGE_BYTES

PATH = "/gossip"
VERSION_HEADER = "Gossipfl-Version"
_PIECE_BYTES = 2**18
_LENGTH_BYTES = 8
MAX_FRAME_BYTES = _PIECE_BYTES + 64
_BURST_SECONDS = 0.05


class TrafficMeter:
    """Counts a node's traffic over all channels, and limits its send rate and receive buffers."""

    def __init__(self, bytes_per_second: float | None = None) -> None:
        self.bytes_sent = 0
        self.piece_bytes = _PIECE_BYTES
        self._arriving = 0
        self._rate = None
        if bytes_per_second:
            burst = bytes_per_second * _BURST_SECONDS
            self._rate = limits.RateLimiter(bytes_per_second, burst)
            self.piece_bytes = int(min(max(burst, limits.MIN_PIECE_BYTES), _PIECE_BYTES))

    async def throttle(self, size: int) -> None:
        if self._rate:
            await self._rate.acquire(size)
        self.bytes_sent += size

    @contextlib.contextmanager
    def reserve_buffer(self, size: int) -> Iterator[None]:
        if self._arriving + size > limits.MAX_ARRIVING_BYTES:
            raise PeerError(f"over {limits.MAX_ARRIVING_BYTES:,} bytes of messages would be arriving at once")
        self._arriving += size
        try:
            yield
        finally:
            self._arriving -= size


class SocketChannel:
    """One WebSocket connection to a peer. Any failure is a PeerError."""

    def __init__(self, websocket: Any, meter: TrafficMeter, timeout: float) -> None:
        self.bytes_sent = 0
        self.failure = ""
        self.stalled = False
        self.device = device_of(websocket.get_extra_info("peercert"))
        self._websocket = websocket
        self._socket = websocket.get_extra_info("socket")
        self._addresses = {end[0] for end in map(websocket.get_extra_info, ("sockname", "peername")) if end}
        self._meter = meter
        self._timeout = timeout

    @property
    def usable(self) -> bool:
        """Whether it is open, as far as we know: a peer that loses power does not close it."""
        return not self.failure and self._socket is not None and self._socket.fileno() >= 0

    async def send(self, data: bytes) -> None:
        view, step = memoryview(data), self._meter.piece_bytes
        lead = len(data).to_bytes(_LENGTH_BYTES, "big")
        for start in range(0, max(len(data), 1), step):
            piece, lead = lead + view[start : start + step], b""
            await self._meter.throttle(len(piece))
            if start:  # or a broken connection is not noticed, and asyncio logs each further write
                await asyncio.sleep(0)
            if not self.usable:
                raise PeerError(self.failure or "the connection broke")
            with self._guarded(self._timeout):
                await self._websocket.send_bytes(piece)
            self.bytes_sent += len(piece)

    async def receive(self, limit: int, timeout: float | None = None) -> bytes:
        first = await self._receive_piece(timeout or self._timeout)
        if len(first) < _LENGTH_BYTES:
            raise PeerError("it sent a message without its length")
        size = int.from_bytes(first[:_LENGTH_BYTES], "big")
        if size > limit:
            raise PeerError(f"it announced {size:,} bytes where the limit is {limit:,}")
        message, pieces = io.BytesIO(), 1  # it grows in place, so a model is never held twice
        message.write(memoryview(first)[_LENGTH_BYTES:])
        # Weights have limits of their own, and come from one peer at a time.
        control = limit == MAX_MESSAGE_BYTES and size > _PIECE_BYTES
        with self._meter.reserve_buffer(size if control else 0):
            while message.tell() < size:
                if pieces > size // limits.MIN_PIECE_BYTES + 1:
                    raise PeerError(f"it sent {size:,} bytes in over {pieces:,} pieces")
                message.write(await self._receive_piece(self._timeout))
                pieces += 1
        if message.tell() != size:
            raise PeerError("it sent more than it announced")
        return message.getvalue()

    def abort(self, reason: str) -> None:
        self.failure = self.failure or reason
        tcp.abort(self._socket)

    def abort_if_using(self, gone: Collection[str]) -> None:
        """A connection to or from an address that is gone would not notice before its timeout."""
        if not self._addresses.isdisjoint(gone):
            self.abort("an address has changed")

    async def close(self) -> None:
        self.abort("the connection is closed")
        with contextlib.suppress(OSError, RuntimeError, aiohttp.ClientError):
            await self._websocket.close()

    async def _receive_piece(self, timeout: float) -> bytes:
        with self._guarded(timeout):
            message = await self._websocket.receive()
        if message.type is not aiohttp.WSMsgType.BINARY or not message.data:
            raise PeerError(self.failure or "it closed the connection")
        data: bytes = message.data
        return data

    @contextlib.contextmanager
    def _guarded(self, timeout: float) -> Iterator[None]:
        if self.failure:
            raise PeerError(self.failure)
        watchdog = tcp.Watchdog(self._socket, timeout, self._stall)
        try:
            yield
        except (OSError, RuntimeError, aiohttp.ClientError):
            raise PeerError(self.failure or "the connection broke") from None
        finally:
            watchdog.cancel()

    def _stall(self, reason: str) -> None:
        self.stalled = True
        self.abort(reason)
