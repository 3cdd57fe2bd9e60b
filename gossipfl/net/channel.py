"""A Channel over a WebSocket.

A message travels in pieces, the first led by its length. So its size is checked before it is read, a timeout
means "no progress" rather than "too slow", and a bandwidth limit is smooth.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from typing import Any, Iterator

import aiohttp

from gossipfl.errors import PeerError

_PIECE_BYTES = 2**18
_LENGTH_BYTES = 8
MAX_FRAME_BYTES = _PIECE_BYTES + 64
_BURST_SECONDS = 0.05


class Meter:
    """Counts what one node sends, on all its channels, and holds that to a rate."""

    def __init__(self, bytes_per_second: float | None = None) -> None:
        self.bytes_sent = 0
        self._rate = bytes_per_second
        self._free_at = 0.0
        self.piece_bytes = int(
            min(max(self._rate * _BURST_SECONDS, 256), _PIECE_BYTES) if self._rate else _PIECE_BYTES
        )

    async def admit(self, size: int) -> None:
        if self._rate:
            now = asyncio.get_running_loop().time()
            self._free_at = max(self._free_at, now - _BURST_SECONDS) + size / self._rate
            await asyncio.sleep(self._free_at - now)
        self.bytes_sent += size


class SocketChannel:
    def __init__(self, websocket: Any, meter: Meter, timeout: float) -> None:
        self.bytes_sent = 0
        self.failure = ""
        self._websocket = websocket
        self._socket = websocket.get_extra_info("socket")
        self._meter = meter
        self._timeout = timeout

    async def send(self, data: bytes) -> None:
        view, step = memoryview(data), self._meter.piece_bytes
        lead = len(data).to_bytes(_LENGTH_BYTES, "big")
        for start in range(0, max(len(data), 1), step):
            piece, lead = lead + view[start : start + step], b""
            await self._meter.admit(len(piece))
            with self._watch(self._timeout):
                await self._websocket.send_bytes(piece)
            self.bytes_sent += len(piece)

    async def receive(self, limit: int, timeout: float | None = None) -> bytes:
        first = await self._piece(timeout or self._timeout)
        if len(first) < _LENGTH_BYTES:
            raise PeerError("it sent a message without its length")
        size = int.from_bytes(first[:_LENGTH_BYTES], "big")
        if size > limit:
            raise PeerError(f"it announced {size:,} bytes where the limit is {limit:,}")
        pieces = [memoryview(first)[_LENGTH_BYTES:]]
        received = len(pieces[0])
        while received < size:
            pieces.append(memoryview(await self._piece(self._timeout)))
            received += len(pieces[-1])
        if received != size:
            raise PeerError("it sent more than it announced")
        return b"".join(pieces)

    def abort(self, reason: str) -> None:
        # A polite close would wait for a peer that may be gone.
        self.failure = self.failure or reason
        with contextlib.suppress(OSError, AttributeError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        self.abort("the connection is closed")
        with contextlib.suppress(OSError, RuntimeError, aiohttp.ClientError):
            await self._websocket.close()

    async def _piece(self, timeout: float) -> bytes:
        with self._watch(timeout):
            message = await self._websocket.receive()
        if message.type is not aiohttp.WSMsgType.BINARY or not message.data:
            raise PeerError(self.failure or "it closed the connection")
        data: bytes = message.data
        return data

    @contextlib.contextmanager
    def _watch(self, timeout: float) -> Iterator[None]:
        if self.failure:
            raise PeerError(self.failure)
        timer = asyncio.get_running_loop().call_later(
            timeout, self.abort, f"it was silent for {timeout:.3g} s"
        )
        try:
            yield
        except (OSError, RuntimeError, aiohttp.ClientError):
            raise PeerError(self.failure or "the connection broke") from None
        finally:
            timer.cancel()
