"""One process of a node. It can be killed, lose its power or be suspended; another may use its folder."""

from __future__ import annotations

import asyncio
import contextvars
from pathlib import Path
from typing import Any, AsyncContextManager, Awaitable, Callable, Coroutine, TypeVar

from gossipfl.errors import PeerError
from gossipfl.net.transport import DEFAULT_PORT, Endpoint, Target
from gossipfl.node.reports.outcome import Outcome
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.messages import MAX_MESSAGE_BYTES
from testbed.simulator.network import End, Network
from testbed.virtual_loop import OWNER
from testbed.virtual_node import VirtualNode

T = TypeVar("T")
Listener = Callable[
    ["Process", str, str, "dict[str, Any]"], None
]  # given the level, the event and its fields


class _Log:
    """Hands each event to the listener, while the process runs."""

    debugging = False  # the timing of stages would read the real clock

    def __init__(self, process: Process, listener: Listener) -> None:
        def at(level: str) -> Callable[..., None]:
            return lambda event, **fields: (
                listener(process, level, event, fields) if process.running else None
            )

        self.debug, self.info, self.warning, self.error = map(at, ("debug", "info", "warning", "error"))


class Process(VirtualNode):
    """Its host is named after its folder. It does nothing before `launch`."""

    network: Network

    def __init__(
        self,
        network: Network,
        options: NodeOptions,
        folder: Path,
        seed: int,
        listener: Listener,
        *,
        exchange_seconds: float,
        job_seconds: float,
        device_key: bool = False,
    ) -> None:
        self.addresses, self.port = (folder.name,), DEFAULT_PORT
        self.running = self.suspended = self.silent = False
        log = _Log(self, listener)
        super().__init__(
            network,
            options,
            folder,
            seed,
            exchange_seconds,
            job_seconds=job_seconds,
            log=log,
            device_key=device_key,
        )
        self.ends: dict[End, None] = {}
        self.connections: dict[str, tuple[Process, float]] = {}  # idle ones, by peer
        self._trap: tuple[int, Callable[[], None]] | None = None
        self.target = Target(self.id, (Endpoint(self.node, DEFAULT_PORT),))
        self.context = contextvars.Context()
        self.context.run(OWNER.set, self)

    def launch(self, program: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self.running, self.network.hosts[self.node] = True, self
        self.task = self.context.copy().run(asyncio.ensure_future, program)
        return self.task

    async def train_to_the_end(
        self, train: Callable[[], Awaitable[None]], on_outcome: Callable[[Outcome], object] | None = None
    ) -> None:
        await train()
        while not await self.finish(on_outcome):
            await train()
        await self.mailbox.wait(self.host.leave())

    # Faults

    def kill(self, *, power_cut: bool = False) -> asyncio.Future[None]:
        """Nothing more is sent, logged or saved. After a power cut, peers are not even told by the kernel."""
        self.running, self.silent = False, power_cut
        self.network.nodes.pop(self.id, None)
        self.resume()
        for end in self.ends:
            end.abort("it was killed")
        self.task.cancel()
        self.runtime.cancel_tasks()
        self.folder.close()
        return asyncio.ensure_future(self.host.close())

    def suspend(self) -> None:
        self.suspended = True
        self.network.loop.suspend(self)

    def resume(self) -> None:
        self.suspended = False
        self.network.loop.resume(self)

    def trap(self, steps: int, fault: Callable[[], None]) -> None:
        """Sets off the fault once this many more messages of exchanges have been sent or read."""
        self._trap = (steps, fault)

    # What the network calls

    def at_step(self, end: End) -> None:
        if self._trap and end.for_model:
            steps, fault = self._trap
            self._trap = (steps - 1, fault) if steps else None
            if not steps:
                fault()

    def sent(self, end: End, data: bytes) -> None:
        self.bytes_sent += len(data)

    def accept(self, end: End) -> None:
        self.context.run(self.runtime.spawn, self.converse(end))

    def open(self, target: Target) -> AsyncContextManager[End]:
        return self.network.open(self, target)

    async def converse(self, end: End) -> None:
        self.ends[end] = None
        try:
            await self.host.handle(end, await end.receive(MAX_MESSAGE_BYTES))
            while end.unread:
                await self.host.handle(end, await end.receive(MAX_MESSAGE_BYTES))
            end.idle = True
        except PeerError:
            end.abort("the connection is closed")
        finally:
            del self.ends[end]

    def browse(self) -> None:
        if self.running and not self.suspended:
            self.context.copy().run(self.discover)
        elif self.running:
            self.network.loop.call_later(1, self.browse)

    def discover(self) -> None:
        """As mDNS does: those that can hear each other now are introduced, and no others."""
        for other in () if self.options.no_mdns else self.network.nodes.values():
            if other is not self and self.network.adjacent(self.node, other.node):
                self.hint(other.target)
                self.network.loop.call_soon(other.hint, self.target, context=other.context)

    def hint(self, target: Target) -> None:
        if self.running:
            self.gossip.hint(target)
