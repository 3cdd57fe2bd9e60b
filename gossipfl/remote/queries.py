"""What may be asked of a node without joining its fleet: whether it is there, and for its model."""

from __future__ import annotations

import asyncio
import hashlib
from dataclasses import dataclass
from typing import Awaitable, Callable, Mapping, Sequence

from gossipfl.errors import GossipError, PeerError
from gossipfl.net.transport import HANDSHAKE_SECONDS, Channel, Target, Transport, request
from gossipfl.protocol import messages
from gossipfl.protocol.messages import MAX_MESSAGE_BYTES, Catalogue, Fetch, Grant, M, Receipt, Sync
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import Member
from gossipfl.protocol.sources import current_holders, serves_versions, sources, to_average
from gossipfl.protocol.versions import Version
from gossipfl.remote.mean import RunningMean
from gossipfl.store.model_file import MAX_MODEL_BYTES, ModelFile, parse_model
from gossipfl.weights import tensor_bytes
from gossipfl.weights.layout import listing

BUSY_SECONDS = 90.0  # the longest wait for a turn, while every node that has the model is serving others
_MAX_SOURCES = 4
_AT_ONCE = 4  # models in memory
_MIN_RETRY_SECONDS = 0.2
_MAX_COPY_SECONDS = 1200.0  # a small board's time for the largest model, and its trainer's longest step


@dataclass(frozen=True)
class FleetModel:
    """A model file that was downloaded from a node."""

    data: bytes  # of a model file
    node: str  # whose it is
    work: int  # the samples that it has been trained on
    version: Version | None = None  # unless its round is still under way, or it is still being scored
    current: bool = False

    @classmethod
    def of(cls, version: Version, data: bytes, node: str, current: bool) -> FleetModel:
        return cls(data, node, version.total_work, version, current)

    def parse(self) -> ModelFile:
        try:
            return parse_model(self.data)
        except ValueError as error:
            raise GossipError(f"Cannot use the model that {self.node} gave: {error}.") from None


async def request_sync(channel: Channel, sync: Sync) -> Sync:
    """The answer begins with the row of the node that gives it."""
    answer = await request(channel, sync, Sync, HANDSHAKE_SECONDS)
    if not answer.sightings:
        raise PeerError("it sent an empty member table")
    return answer


async def round_trip(transport: Transport, target: Target) -> tuple[Member, float]:
    """Who answers there, and in how many seconds once connected."""
    clock = asyncio.get_running_loop().time
    async with transport.open(target) as channel:
        began = clock()
        answer = await request_sync(channel, Sync(partial=True))
        return answer.sightings[0].member, clock() - began


async def request_catalogue(transport: Transport, member: Member, limit: int) -> Catalogue:
    async with transport.open(Target.of(member)) as channel:
        return await request(channel, Catalogue(limit=limit), Catalogue, HANDSHAKE_SECONDS)


async def fetch_model(
    transport: Transport,
    live: Sequence[Member],
    local: Mapping[str, Callable[[], Awaitable[bytes]]] | None = None,
) -> FleetModel:
    """The current version of a fleet that stays, or else the best model there is. Raises GossipError.

    `local` gives the model of a node in this process, by its id.
    """

    async def own(member: Member) -> FleetModel | Grant:
        if local and member.id in local:
            return FleetModel(await local[member.id](), member.node, member.work)
        return await _fetch_from(transport, member)

    async def current(member: Member) -> FleetModel | Grant:
        sha256 = (await request_catalogue(transport, member, 0)).current
        found = await fetch_version_from(transport, member, sha256) if sha256 else Grant(absent=True)
        return found if isinstance(found, Grant) else FleetModel.of(*found, member.node, True)

    if serves_versions(holders := current_holders(live)):
        return await _from_any(holders, current)
    members = to_average(live)
    return (len(members) > 1 and await _mean_of(members, own)) or await _from_any(sources(live), own)


async def _mean_of(
    members: Sequence[Member], fetch: Callable[[Member], Awaitable[FleetModel | Grant]]
) -> FleetModel | None:
    """Of those that give their model, by their weights; or the result, if there is one by now."""
    mean, given, run = RunningMean(), [], asyncio.get_running_loop().run_in_executor
    for start in range(0, len(members), _AT_ONCE):
        group = members[start : start + _AT_ONCE]
        copies = await asyncio.gather(*(_from_any([each], fetch) for each in group), return_exceptions=True)
        for member, copy in zip(group, copies):
            if isinstance(copy, FleetModel):
                if copy.version:
                    return copy
                if await run(None, mean.add, copy.data, member.weight):
                    given.append((member.node, copy.work))
            elif not isinstance(copy, GossipError):
                raise copy
    if not given:
        return None
    names = listing(sorted(node for node, _ in given), quoted=False)
    source = f"the mean of {names}" if len(given) > 1 else names
    return FleetModel(await run(None, mean.file), source, max(work for _, work in given))


async def fetch_version(
    transport: Transport, storing: Sequence[Member], version: Version, current: bool
) -> FleetModel:
    """Raises GossipError."""

    async def fetch(member: Member) -> FleetModel | Grant:
        found = await fetch_version_from(transport, member, version.sha256)
        return found if isinstance(found, Grant) else FleetModel.of(version, found[1], member.node, current)

    return await _from_any(storing, fetch)


async def _from_any(
    members: Sequence[Member], fetch: Callable[[Member], Awaitable[FleetModel | Grant]]
) -> FleetModel:
    """From the first that gives it. Raises GossipError, with each one's reason."""
    if not members:
        raise GossipError("No live node has a model yet.")
    clock = asyncio.get_running_loop().time
    deadline, left = clock() + BUSY_SECONDS, list(members)
    reasons: list[str] = []
    while left and len(reasons) < _MAX_SOURCES:
        waits = []
        for member in left[:_MAX_SOURCES]:
            try:
                outcome = await fetch(member)
                if isinstance(outcome, Grant) and outcome.absent:
                    raise PeerError("it no longer stores that version")
            except PeerError as error:
                left.remove(member)
                reasons.append(f"{member.node}: {error}.")
                continue
            if isinstance(outcome, FleetModel):
                return outcome
            waits.append(max(outcome.seconds, _MIN_RETRY_SECONDS))
        if clock() + min(waits, default=0) > deadline:
            raise GossipError("The nodes are busy giving the model to others. Try again in a minute.")
        await asyncio.sleep(min(waits, default=0))
    raise GossipError(f"No node gave its model. {' '.join(reasons)}")


async def fetch_version_from(
    transport: Transport, member: Member, sha256: str
) -> tuple[Version, bytes] | Grant:
    """The Grant if the node is busy or lacks that version. Raises PeerError."""
    found = await _fetch(transport, member, Fetch(sha256), Version)
    if not isinstance(found, Grant):
        await asyncio.get_running_loop().run_in_executor(None, _check, found[1], sha256)
        if found[0].sha256 != sha256:
            raise PeerError("it sent the record of another version")
    return found


async def _fetch_from(transport: Transport, member: Member) -> FleetModel | Grant:
    found = await _fetch(transport, member, Fetch(), Provenance)
    if isinstance(found, Grant):
        return found
    provenance, data = found
    result = provenance.result
    await asyncio.get_running_loop().run_in_executor(None, _check, data, result.sha256 if result else "")
    if result and (result.votes or not provenance.published.parents):  # it can no longer be held back
        return FleetModel.of(provenance.held, data, member.node, True)
    return FleetModel(data, member.node, sum(provenance.whole().held_by_node().values()))


async def _fetch(
    transport: Transport, member: Member, fetch: Fetch, header: type[M]
) -> tuple[M, bytes] | Grant:
    async with transport.open(Target.of(member)) as channel:
        grant = await request(channel, fetch, Grant, HANDSHAKE_SECONDS)
        if grant.busy or grant.absent:
            return grant
        wait = min(grant.seconds, _MAX_COPY_SECONDS)
        described = messages.expect(header, await channel.receive(MAX_MESSAGE_BYTES, wait))
        data = await channel.receive(MAX_MODEL_BYTES)
        await channel.send(messages.pack(Receipt()))
    return described, data


def _check(data: bytes, sha256: str) -> None:
    try:
        if tensor_bytes.declared_size(data) != len(data):
            raise ValueError("it is cut short or damaged")
        if sha256 and hashlib.sha256(data).hexdigest() != sha256:
            raise ValueError("it does not have the announced hash")
    except ValueError as error:
        raise PeerError(f"its model is unusable, as {error}") from None
