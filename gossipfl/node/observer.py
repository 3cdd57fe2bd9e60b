"""Looking at a fleet without joining it."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from gossipfl.errors import PeerError
from gossipfl.net import interfaces
from gossipfl.net.channel import Meter
from gossipfl.net.client import Client
from gossipfl.net.mdns import Mdns
from gossipfl.net.transport import HANDSHAKE_SECONDS, RefusedError, Target
from gossipfl.node.host import new_identity, reach_of
from gossipfl.node.options import NodeOptions
from gossipfl.node.settings import fleet_key
from gossipfl.protocol import messages
from gossipfl.protocol.members import dead_after
from gossipfl.protocol.messages import MAX_MESSAGE_BYTES, Sighting, Sync
from gossipfl.protocol.records import Member, State

_SEARCH_SECONDS = 3.0
_LINGER_SECONDS = 0.2  # after the first answer, for fresher rows from the others
_MAX_ASKED = 32


@dataclass(frozen=True)
class Seen:
    member: Member
    state: str  # the member's own, or "dead"
    silent_seconds: float


@dataclass(frozen=True)
class Survey:
    nodes: list[Seen]
    problems: list[str]  # why nodes that were found could not be asked


def survey(options: NodeOptions) -> Survey:
    interfaces.check_interfaces(options.interface)
    return asyncio.run(_Observer(options).look())


class _Observer:
    def __init__(self, options: NodeOptions) -> None:
        self._options = options
        self._identity = new_identity(options, fleet_key(options, make=False)[0])
        self._sightings: dict[str, Sighting] = {}
        self._problems: dict[str, None] = {}
        self._asked: dict[Target, asyncio.Future[None]] = {}

    async def look(self) -> Survey:
        options, loop = self._options, asyncio.get_running_loop()
        loop.set_exception_handler(lambda *_: None)
        self._client = Client(self._identity, Meter(), HANDSHAKE_SECONDS)
        addresses = reach_of(options).multicast_on(interfaces.addresses(options.interface))
        mdns = None
        try:
            if addresses and not options.no_mdns:
                try:
                    mdns = Mdns(self._identity, addresses, self._consider, self._problems.setdefault)
                except (OSError, RuntimeError) as error:
                    self._problems.setdefault(f"Discovery cannot start ({error}).")
            for endpoint in options.peer:
                self._consider(Target("", (endpoint,)))
            deadline = loop.time() + _SEARCH_SECONDS
            while not self._sightings and loop.time() < deadline and (mdns or self._asking()):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            await asyncio.sleep(_LINGER_SECONDS)
        finally:
            if mdns:
                await mdns.close()
            for task in self._asked.values():
                task.cancel()
            await asyncio.gather(*self._asked.values(), return_exceptions=True)
            await self._client.close()
        return Survey(_current(list(self._sightings.values())), list(self._problems))

    def _asking(self) -> bool:
        return not all(task.done() for task in self._asked.values())

    def _consider(self, target: Target) -> None:
        if target not in self._asked and (not self._sightings or len(self._asked) < _MAX_ASKED):
            self._asked[target] = asyncio.ensure_future(self._ask(target))

    async def _ask(self, target: Target) -> None:
        try:
            async with self._client.open(target) as channel:
                await channel.send(messages.pack(Sync()))
                sync = messages.expect(Sync, await channel.receive(MAX_MESSAGE_BYTES))
        except PeerError as error:
            if isinstance(error, RefusedError) or not target.id:
                self._problems.setdefault(str(error))
            return
        for sighting in sync.sightings:
            known = self._sightings.get(sighting.member.id)
            if known is None or sighting.member.counter > known.member.counter:
                self._sightings[sighting.member.id] = sighting


def _current(sightings: list[Sighting]) -> list[Seen]:
    """One row per device: a restarted node hides the rows of its earlier processes."""
    limit = dead_after(len(sightings))
    newest: dict[object, Seen] = {}
    for sighting in sorted(sightings, key=lambda sighting: -sighting.age):
        member = sighting.member
        dead = sighting.age > limit and member.state is not State.LEFT
        seen = Seen(member, "dead" if dead else member.state.value, sighting.age)
        for key, earlier in list(newest.items()):
            gone = earlier.state in ("dead", State.LEFT.value) or earlier.member.port == member.port
            if gone and (earlier.member.node, earlier.member.addresses) == (member.node, member.addresses):
                del newest[key]
        newest[member.id] = seen
    return sorted(newest.values(), key=lambda seen: (seen.member.node, seen.member.id))
