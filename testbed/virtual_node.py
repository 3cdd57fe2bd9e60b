"""The shipped node on an event loop whose clock jumps to the next deadline, with its network in memory.

Everything but the sockets and the trainer's thread is the real code. Computing takes no virtual time, so the
caller says what a training step and an exchange cost. `testbed/simulator/` adds faults.
"""

from __future__ import annotations

import asyncio
import contextlib
import random
from concurrent.futures import Future
from pathlib import Path
from typing import Any, AsyncIterator, Awaitable, Callable, Collection, TypeVar

from gossipfl.errors import PeerError
from gossipfl.net import tls
from gossipfl.net.signing import Signer
from gossipfl.net.transport import Endpoint, Handler, Target
from gossipfl.node.host import Host
from gossipfl.node.mailbox import Mailbox
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.members.gossip import Gossip
from gossipfl.node.model.enrolment import Enrolment
from gossipfl.node.model.resume import open_model, read_stored, reopen_model
from gossipfl.node.reports.outcome import Outcome
from gossipfl.node.runtime import Runtime
from gossipfl.observe.logs import Log, make_log
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.board import Board
from gossipfl.protocol.messages import MAX_MESSAGE_BYTES, TaskInfo
from gossipfl.protocol.phases import Action
from gossipfl.protocol.records import Member, id_suffix
from gossipfl.store.folder import StateFolder
from gossipfl.store.keys import Key
from testbed.virtual_loop import run_virtually

__all__ = ["VirtualNetwork", "VirtualNode", "run_virtually"]

T = TypeVar("T")

_TURN_BYTES = 2**15


_KEY = Key(bytes(20))
FLEET_SIGNER = Signer(_KEY)


def _device_signer(name: str) -> Signer:
    return Signer(tls.invite(_KEY, name))


class _Channel:
    """One end of a conversation that nothing disturbs."""

    other: _Channel
    device = ""

    def __init__(self, node: VirtualNode) -> None:
        self.bytes_sent = 0
        self.inbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._node = node

    async def send(self, data: bytes) -> None:
        self.bytes_sent += len(data)
        await self._node.transmit(self, data)
        self.other.inbox.put_nowait(data)

    async def receive(self, limit: int, timeout: float | None = None) -> bytes:
        timer = asyncio.get_running_loop().call_later(timeout or self._node.options.timeout, self.abort, "")
        data = await self.inbox.get()
        timer.cancel()
        if data is None or len(data) > limit:
            self.abort("")
            raise PeerError("the connection broke")
        return data

    def abort(self, reason: str) -> None:
        for end in (self, self.other):
            end.inbox.put_nowait(None)


class VirtualNetwork:
    """The nodes that listen, and the link between any two."""

    def __init__(self, delay: float = 0.0003, bytes_per_second: float = 12.5e6) -> None:
        self.delay = delay
        self.bytes_per_second = bytes_per_second
        self.nodes: dict[str, VirtualNode] = {}


class VirtualMailbox(Mailbox):
    """`Mailbox.serve` with no thread: while the trainer waits, a job is done `job_seconds` after it comes."""

    def __init__(self, job_seconds: float) -> None:
        super().__init__(cpu_clock=lambda: 0.0)
        self._job_seconds = job_seconds
        self.waiting = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        if self.waiting and not self.has_jobs:
            asyncio.get_running_loop().call_later(self._job_seconds, self._serve)
        return super().submit(job)

    async def wait(self, work: Awaitable[T]) -> T:
        self.waiting = True
        try:
            with self.idle():
                self.run_jobs()
                result = await work
                self.run_jobs()
                return result
        finally:
            self.waiting = False

    async def until_pulled(self) -> None:
        """The wait of `step` for a pull, which cannot block here."""
        self.waiting = True
        while self.lead >= self.max_lead:  # noqa: ASYNC110
            await asyncio.sleep(self._job_seconds)
        self.waiting = False

    async def until_resumed(self) -> None:
        """The wait of `step` during a pause."""
        while self._pause:
            await self.wait(asyncio.wrap_future(self._pause))

    def serve(self, until: Future[Any]) -> None:
        """See `until_resumed`."""

    def _wait_for_pull(self) -> None:
        """See `until_pulled`."""

    def _serve(self) -> None:
        if self.waiting:
            self.run_jobs()


class VirtualNode:
    """A `Host`, with this as its network and as its `Session`. It must be made on the virtual loop."""

    addresses: tuple[str, ...] = ()
    port = 0

    def __init__(
        self,
        network: VirtualNetwork,
        options: NodeOptions,
        folder: Path,
        seed: int,
        exchange_seconds: float,
        *,
        job_seconds: float = 0.003,
        log: Log = None,
        device_key: bool = False,
    ) -> None:
        rng = random.Random(seed)
        self.id, self.node = f"{rng.getrandbits(64):016x}", folder.name
        self.signer = _device_signer(self.node) if device_key else FLEET_SIGNER
        if device_key:
            self.id = self.id[:8] + id_suffix(self.node)
        self.network, self.transport, self.options = network, self, options
        self.bytes_sent = 0
        self.folder = StateFolder(folder)
        self.mailbox = VirtualMailbox(job_seconds)
        self._exchange_seconds = exchange_seconds
        self._uplink = asyncio.Lock()
        self.runtime = Runtime(
            log or make_log(options.log_level, "text"), rng, self.cpu_seconds, self.idle_cores
        )
        self.host = Host(options, self.runtime, self, self.mailbox, self.folder, TaskInfo())
        self.fleet = self.host.fleet

    # As a `Session`

    async def enrol(self, enrolment: Enrolment, read_sensors: Callable[[], Board] | None = None) -> None:
        """Resumes from the folder's checkpoint, if it has one."""
        folder, log = self.folder, self.runtime.log
        opening = open_model(
            enrolment,
            read_stored(folder, log),
            folder,
            log,
            fresh=self.options.fresh,
            stays=self.options.watch,
        )
        await self.host.start(read_sensors)
        self.run = self.host.begin_run(opening)
        self.discover()
        await self.mailbox.wait(self.run.next_turn())

    async def enrol_again(self, enrolment: Enrolment) -> None:
        last = await self.mailbox.wait(self.host.end_run())
        self.run = self.host.begin_run(reopen_model(enrolment, last, self.folder, self.runtime.log))
        await self.mailbox.wait(self.run.next_turn())

    async def next_turn(self, on_outcome: Callable[[Outcome], object] | None = None) -> Action:
        """Ends our training, and returns TRAIN, ENROL or EXIT."""
        while (turn := await self.mailbox.wait(self.run.next_turn())) is Action.REPORT:
            if outcome := await self.mailbox.wait(self.run.report()):
                if on_outcome:
                    on_outcome(outcome)
                self.folder.versions.mark_announced(outcome.published.sha256, outcome.model_sha256)
        if turn is Action.ENROL:
            self.host.note_data(changed=False)
        return turn

    async def finish(self, on_outcome: Callable[[Outcome], object] | None = None) -> bool:
        """Returns False if it is to train again."""
        return await self.next_turn(on_outcome) is Action.EXIT

    async def leave(self) -> None:
        await self.mailbox.wait(self.host.leave())
        await self.host.close()

    @property
    def me(self) -> Member:
        return self.fleet.me

    @property
    def progress(self) -> float:
        return self.mailbox.status.estimate.progress(self.mailbox.samples)

    @property
    def done(self) -> bool:
        return self.mailbox.status.estimate.done(self.mailbox.samples)

    # As a `Network`

    async def start(self, handle: Handler, fleet: Fleet, gossip: Gossip) -> None:
        self.gossip = gossip
        self.network.nodes[self.id] = self

    async def close(self) -> None:
        self.network.nodes.pop(self.id, None)
        self.folder.close()

    def shut_out(self, revoked: Collection[str]) -> None:
        """Revoking is the real sockets' job."""

    def discover(self) -> None:
        for other in (key for key in self.network.nodes if key != self.id):
            self.gossip.hint(Target(other, ()))

    @contextlib.asynccontextmanager
    async def open(self, target: Target) -> AsyncIterator[_Channel]:
        peer = self.network.nodes.get(target.id)
        if peer is None:
            await asyncio.sleep(self.network.delay)
            raise PeerError("no one listens there")
        ours, theirs = _Channel(self), _Channel(peer)
        ours.other, theirs.other = theirs, ours
        peer.runtime.spawn(peer.converse(theirs))
        try:
            yield ours
        except BaseException:
            ours.abort("")
            raise

    async def converse(self, channel: _Channel) -> None:
        try:
            await self.host.handle(channel, await channel.receive(MAX_MESSAGE_BYTES))
        except PeerError:
            channel.abort("")

    async def look_up(self, endpoint: Endpoint) -> list[Endpoint]:
        return [endpoint]

    def remember(self, peer: str, endpoint: Endpoint) -> None:
        """Nodes are reached by id here."""

    async def transmit(self, channel: _Channel, data: bytes) -> None:
        """A node's conversations take turns on its link."""
        self.bytes_sent += len(data)
        for start in range(0, len(data), _TURN_BYTES):
            async with self._uplink:
                await asyncio.sleep(min(len(data) - start, _TURN_BYTES) / self.network.bytes_per_second)
        await asyncio.sleep(self.network.delay)

    # As a processor

    def idle_cores(self) -> float:
        return 0.0

    def cpu_seconds(self) -> float:
        return self._exchange_seconds * self.host.run.activity().exchanges if self.host.run else 0.0
