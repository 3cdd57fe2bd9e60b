"""Faults as a program sees them through TCP: a lost packet is a delay, and a cut is silence."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import random
from collections import deque
from typing import TYPE_CHECKING, AsyncIterator

from gossipfl.errors import PeerError
from gossipfl.net.client import IDLE_SECONDS
from gossipfl.net.transport import HANDSHAKE_SECONDS, Target
from testbed.shapes import Links
from testbed.virtual_node import VirtualNetwork

if TYPE_CHECKING:
    from testbed.simulator.process import Process

_PACKET_BYTES = 1400
_MIN_RESEND_SECONDS, _SYN_RESEND_SECONDS = 0.2, 1.0  # Linux's; they double at each try
_MAX_RESENDS = 8
_CONNECT_TRIPS = 3  # TCP, TLS and the WebSocket
_KEPT_CONNECTIONS = 16


class Network(VirtualNetwork):
    """Hosts, and the faults that lie between them at this moment."""

    def __init__(
        self, seed: int = 0, delay: float = 0.002, loss: float = 0.0, bytes_per_second: float = 12.5e6
    ) -> None:
        super().__init__(delay, bytes_per_second)
        self.loss = loss  # of each packet
        self.resets = 0.0  # the chance that a message ends its connection
        self.cuts: list[frozenset[str]] = []  # hosts that hear only each other
        self.one_way: list[tuple[str, str]] = []  # the first cannot dial the second, as behind a firewall
        self.links: Links | None = None  # who can dial whom, where that is not everyone
        self.slow: dict[str, float] = {}  # bytes per second, of the hosts with a link of their own
        self.hosts: dict[str, Process] = {}  # the latest process on each
        self.rng = random.Random(seed)
        self.loop = asyncio.get_running_loop()
        self.context = contextvars.Context()  # packets move on while a process is suspended

    def linked(self, a: str, b: str) -> bool:
        return not self.cuts or all((a in side) == (b in side) for side in self.cuts)

    def may_dial(self, caller: str, callee: str) -> bool:
        laid = self.links is None or (caller, callee) in self.links
        return laid and (caller, callee) not in self.one_way and self.linked(caller, callee)

    def adjacent(self, a: str, b: str) -> bool:
        return self.linked(a, b) and (self.links is None or (a, b) in self.links or (b, a) in self.links)

    def rate(self, a: str, b: str) -> float:
        return min(self.slow.get(host, self.bytes_per_second) for host in (a, b))

    def transit(self, size: int = 0, resend: float | None = None) -> float:
        seconds = self.delay * (1 + 0.2 * self.rng.random())
        resend = resend or _MIN_RESEND_SECONDS + 2 * self.delay
        lost = 1 - (1 - self.loss) ** (1 + size // _PACKET_BYTES)
        while lost and self.rng.random() < lost:
            seconds, resend, lost = seconds + resend, 2 * resend, self.loss
        return seconds

    @contextlib.asynccontextmanager
    async def open(self, dialler: Process, target: Target) -> AsyncIterator[End]:
        peer, since = dialler.connections.pop(target.id, (None, 0.0))
        if peer is None or self.loop.time() - since >= IDLE_SECONDS:
            peer = await self._connect(dialler, target)
        ours = End(self, dialler, peer)
        try:
            yield ours
        except BaseException:
            ours.abort("the connection is closed")
            raise
        finally:
            dialler.ends.pop(ours, None)
        if target.id and not ours.failure:
            dialler.connections[target.id] = (peer, self.loop.time())
            if len(dialler.connections) > _KEPT_CONNECTIONS:
                del dialler.connections[next(iter(dialler.connections))]

    async def _connect(self, dialler: Process, target: Target) -> Process:
        host, began = target.endpoints[0].host, self.loop.time()
        for tries_at in (0, _SYN_RESEND_SECONDS, 3 * _SYN_RESEND_SECONDS):
            if tries_at:
                await asyncio.sleep(began + tries_at - self.loop.time())
            peer = self.hosts.get(host)
            if not self.may_dial(dialler.node, host) or peer is None or peer.silent:
                continue
            seconds = sum(self.transit(resend=_SYN_RESEND_SECONDS) for _ in range(2))
            if peer.running:
                seconds += sum(self.transit() for _ in range(2 * _CONNECT_TRIPS - 2))
            if peer.suspended or tries_at + seconds > HANDSHAKE_SECONDS:
                break
            await asyncio.sleep(seconds)
            if not peer.running or target.id not in ("", peer.id):
                raise PeerError("no such node listens there")
            return peer
        await asyncio.sleep(began + HANDSHAKE_SECONDS - self.loop.time())
        raise PeerError(f"{host} did not answer")


class End:
    """One end of a connection, as a Channel."""

    def __init__(self, network: Network, owner: Process, peer: Process, other: End | None = None) -> None:
        self.bytes_sent = 0
        self.failure = ""
        self.for_model = False  # the conversation began with an Offer
        self.idle = other is not None  # the next message opens a conversation
        self._network, self.owner, self.device = network, owner, peer.signer.device
        self._inbox: deque[bytes | None] = deque()
        self._outbox: deque[tuple[float, bytes | None]] = deque()
        self._reader: asyncio.Future[None] | None = None
        self.other = other or End(network, peer, owner, self)
        if other is None:
            owner.ends[self] = None

    async def send(self, data: bytes) -> None:
        network = self._network
        if not self.bytes_sent and data.startswith(b"\x92\xa5Offer"):
            self.for_model = self.other.for_model = True
        self.owner.at_step(self)
        if network.resets and network.rng.random() < network.resets:
            self.abort("the connection broke")
        self._check()
        self.bytes_sent += len(data)
        self.owner.sent(self, data)
        if len(data) > _PACKET_BYTES * 10:  # less goes into the socket's buffer at once
            await asyncio.sleep(len(data) / network.rate(self.owner.node, self.other.owner.node))
            self._check()
        self._post(data)

    async def receive(self, limit: int, timeout: float | None = None) -> bytes:
        if not self._inbox:
            self._check()
            loop, self._reader = self._network.loop, self._network.loop.create_future()
            timer = loop.call_later(timeout or self.owner.options.timeout, self.abort, "it was silent")
            try:
                await self._reader
            finally:
                timer.cancel()
        self._check()
        data = self._inbox.popleft()
        self.owner.at_step(self)
        if data is None or len(data) > limit:
            self.abort("it closed the connection")
        self._check()
        return data

    def abort(self, reason: str) -> None:
        if not self.failure:
            self.failure = reason
            self._post(None)
            self._wake()

    def deliver(self, data: bytes | None) -> None:
        self._inbox.append(data)
        self._wake()

    @property
    def unread(self) -> bool:
        return bool(self._inbox)

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _check(self) -> None:
        if self.failure:
            raise PeerError(self.failure)

    def _post(self, data: bytes | None) -> None:
        network = self._network
        self._outbox.append((network.loop.time() + network.transit(len(data or b"")), data))
        if len(self._outbox) == 1:
            self._later(self._outbox[0][0], 0)

    def _later(self, when: float, resends: int) -> None:
        self._network.loop.call_at(when, self._arrive, resends, context=self._network.context)

    def _arrive(self, resends: int) -> None:
        network, other, peer = self._network, self.other, self.other.owner
        if self.owner.silent or resends > _MAX_RESENDS:
            return
        if peer.silent or not network.linked(self.owner.node, peer.node):
            self._later(network.loop.time() + _MIN_RESEND_SECONDS * 2**resends, resends + 1)
            return
        _, data = self._outbox.popleft()
        if self._outbox:
            self._later(self._outbox[0][0], 0)
        other.deliver(data)
        if not peer.running:
            other.abort("it has ended")
        elif other.idle and data is not None:
            other.idle = False
            peer.accept(other)
