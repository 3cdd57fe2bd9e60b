"""A running fleet's versions: listing them, and making an earlier one current."""

from __future__ import annotations

import asyncio
import contextlib
import math
from dataclasses import dataclass
from typing import Callable, Sequence

from msgspec.structs import replace

from gossipfl.errors import GossipError, PeerError
from gossipfl.net import limits
from gossipfl.net.transport import Target, Transport
from gossipfl.protocol import messages
from gossipfl.protocol.messages import MAX_MESSAGE_BYTES, MAX_VERSIONS, Catalogue, Receipt, Rollback
from gossipfl.protocol.orders import SignedOrder
from gossipfl.protocol.records import Member
from gossipfl.protocol.sources import current_holders
from gossipfl.protocol.versions import Version
from gossipfl.remote import queries
from gossipfl.remote.observer import Observer

_MAX_ASKED = 32
_MAX_AT_ONCE = limits.MAX_DIALS // 4  # each may race several addresses
_MAX_TRIED = 4
_RECENT = 3  # versions, among which the last round's is looked for
_ROLLBACK_SECONDS = 300.0  # for a small board to write a large model three times
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class FleetVersions:
    """What each node that was asked knows: only the versions that it saw."""

    answers: list[tuple[Member, Catalogue]]  # those that hold the fleet's current version first
    problems: list[str]

    def merged(self) -> Catalogue:
        records: dict[str, list[tuple[Member, Version]]] = {}
        for member, catalogue in self.answers:
            for version in catalogue.versions:
                records.setdefault(version.sha256, []).append((member, version))
        known = {sha256: _most_credible(given) for sha256, given in records.items()}
        versions = tuple(sorted(known.values(), key=lambda each: (each.number, each.sha256)))
        stored = tuple(sha256 for sha256 in known if self.storing(sha256))
        return Catalogue(versions, stored, self.answers[0][1].current)

    def storing(self, sha256: str) -> list[Member]:
        return [member for member, catalogue in self.answers if sha256 in catalogue.stored]


def _most_credible(records: Sequence[tuple[Member, Version]]) -> Version:
    """Of several records of one model, the one with the most scores. A device key can invent scores, though.

    Its record cannot be checked, as it may predate device keys. So it yields to a scored one from a holder of
    the fleet key, or from more devices.
    """
    from_devices = [(member.node, _unsigned(version)) for member, version in records if member.device_key]

    def rank(record: tuple[Member, Version]) -> tuple[bool, float, int]:
        member, version = record
        claim = _unsigned(version)
        backers = (
            len({node for node, each in from_devices if each == claim}) if member.device_key else math.inf
        )
        return bool(version.scores), backers, len(version.scores)

    return max(records, key=rank)[1]


def _unsigned(version: Version) -> Version:
    """Honest nodes hold the same scores under different signatures."""
    return replace(
        version, scores={key: replace(each, signature=b"") for key, each in version.scores.items()}
    )


async def fleet_versions(transport: Transport, live: Sequence[Member]) -> FleetVersions:
    first = current_holders(live)
    rest = sorted((each for each in live if each.layout), key=lambda each: -each.last_version)
    members = list({each.id: each for each in (*first, *rest)}.values())
    turns, problems = asyncio.Semaphore(_MAX_AT_ONCE), []

    async def ask(member: Member) -> Catalogue | None:
        async with turns:
            try:
                return await queries.request_catalogue(transport, member, MAX_VERSIONS - 1)
            except PeerError as error:
                problems.append(f"{member.node} did not list its versions: {error}.")
                return None

    catalogues = await asyncio.gather(*map(ask, members[:_MAX_ASKED]))
    if len(members) > _MAX_ASKED:
        problems.append(f"{_MAX_ASKED} of the {len(members)} nodes were asked, so a version may be missing.")
    return FleetVersions([(member, each) for member, each in zip(members, catalogues) if each], problems)


@dataclass(frozen=True)
class Standing:
    """The fleet's current version, and its successor if that was held back."""

    current: Version | None = None
    held_back: Version | None = None
    problem: str = ""


async def standing(transport: Transport, live: Sequence[Member], seconds: float) -> Standing:
    """Asks one node, and another if that fails within `seconds`."""
    problem = ""
    for member in current_holders(live)[:2]:
        try:
            asking = queries.request_catalogue(transport, member, _RECENT)
            catalogue = await asyncio.wait_for(asking, seconds)
        except (PeerError, asyncio.TimeoutError) as error:
            problem = f"{member.node} did not give the scores: {str(error) or 'it took too long'}."
            continue
        current = next((each for each in catalogue.versions if each.sha256 == catalogue.current), None)
        if current is None:
            continue
        successors = [each for each in catalogue.versions if current.sha256 in each.parents and not each.kept]
        judged = [each for each in successors if each.scores]
        return Standing(current, judged[-1] if judged and judged[-1].held_back else None)
    return Standing(problem=problem)


async def roll_back(
    transport: Transport, storing: Sequence[Member], target: Version, order: Callable[[], SignedOrder]
) -> Member:
    """Returns the node that did it, with its row from before. Raises GossipError."""
    reasons = []
    for member in storing[:_MAX_TRIED]:
        try:
            async with transport.open(Target.of(member)) as channel:
                await channel.send(messages.pack(Rollback(target.sha256, order())))
                reply = await channel.receive(MAX_MESSAGE_BYTES, _ROLLBACK_SECONDS)
                refusal = messages.expect(Receipt, reply).refusal
        except PeerError as error:
            reasons.append(f"{member.node} did not confirm it, and may have done it: {error}.")
            continue
        if not refusal:
            return member
        reasons.append(f"{member.node} refused: {refusal}.")
    raise GossipError(f"No node confirmed the rollback to version {target.number}. {' '.join(reasons)}")


async def await_rollback(
    observer: Observer, before: Member, target: Version, seconds: float
) -> tuple[list[str], list[str]]:
    """The names of the nodes that have taken it, and of the live ones that have not within `seconds`."""
    taken: dict[str, str] = {}
    lagging: list[str] = []

    async def follow() -> None:
        while True:
            nodes = (await observer.poll()).nodes
            for member in (node.member for node in nodes):
                written = member.version == target.number or member.version > before.last_version
                if written and member.history.overrules(before.history):
                    taken[member.id] = member.node
            lagging[:] = [node.member.node for node in nodes if node.live and node.member.id not in taken]
            if not lagging:
                return
            await asyncio.sleep(_POLL_SECONDS)

    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(follow(), seconds)
    return sorted(taken.values()), lagging
