"""Fetching from the nodes what a dashboard needs beyond their rows: journals, versions and the result."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from typing import Awaitable, Callable, Sequence

from msgspec.structs import replace

from gossipfl.errors import GossipError, PeerError
from gossipfl.net.transport import HANDSHAKE_SECONDS, Target, Transport, request
from gossipfl.observe.dashboard.history import MAX_NODES, NodeHistory
from gossipfl.observe.dashboard.rows import by_name, usual_layout
from gossipfl.observe.observed_node import DEAD, ObservedNode
from gossipfl.protocol.journal import Journal
from gossipfl.protocol.messages import Catalogue
from gossipfl.protocol.records import Member
from gossipfl.protocol.versions import Version
from gossipfl.remote.queries import fetch_version
from gossipfl.remote.versions import FleetVersions, fleet_versions

_PATIENCE_SECONDS = 0.5  # for the answers, before the page goes on without them


class JournalFollower:
    """Keeps a copy of the first nodes' journals. A node that leaves waits until `on_leaving` returns."""

    def __init__(
        self, transport: Transport, on_leaving: Callable[[Member], Awaitable[object]] | None = None
    ) -> None:
        self.histories: dict[str, NodeHistory] = {}  # by process
        self._transport, self._on_leaving = transport, on_leaving
        self._reader = secrets.token_hex(8)
        self._asking: dict[str, asyncio.Future[None]] = {}
        self._done: set[str] = set()

    async def follow(
        self, rows: Sequence[ObservedNode], own: Callable[[Journal], Journal] | None = None
    ) -> None:
        """`own` answers for the first of the rows."""
        ids = {row.member.id for row in rows}
        self.histories = {key: each for key, each in self.histories.items() if key in ids}
        self._done &= ids
        if own:
            history = self.histories.setdefault(rows[0].member.id, NodeHistory())
            history.take(own(replace(history.marks, left=True)), time.monotonic())
        others = [row for row in rows[bool(own) :] if row.state != DEAD and row.member.id not in self._done]
        for row in sorted(others, key=lambda row: (row.member.id not in self.histories, row.member.node))[
            :MAX_NODES
        ]:
            if row.member.id not in self._asking:
                self._asking[row.member.id] = asyncio.ensure_future(self._ask(row))
        if self._asking:
            await asyncio.wait(self._asking.values(), timeout=_PATIENCE_SECONDS)

    async def close(self) -> None:
        while self._asking:  # before Python 3.12, wait_for can swallow a cancellation
            for task in self._asking.values():
                task.cancel()
            await asyncio.wait(self._asking.values(), timeout=0.1)
            self._asking = {key: task for key, task in self._asking.items() if not task.done()}

    async def _ask(self, row: ObservedNode) -> None:
        member = row.member
        try:
            with contextlib.suppress(PeerError):
                if not row.live:
                    self._done.add(member.id)
                if await self._fetch(member, left=False):
                    self._done.add(member.id)
                    if self._on_leaving:
                        await self._on_leaving(member)
                    await self._fetch(member, left=True)
        finally:
            del self._asking[member.id]

    async def _fetch(self, member: Member, *, left: bool) -> bool:
        history = self.histories.get(member.id) or NodeHistory()
        async with self._transport.open(Target.of(member)) as channel:
            marks = replace(history.marks, reader=self._reader, left=left)
            answer = await request(channel, marks, Journal, HANDSHAKE_SECONDS)
        history.take(answer, time.monotonic())
        self.histories[member.id] = history
        return answer.left


class VersionFollower:
    """Keeps the list of the fleet's versions, and the current model of a fleet that is leaving."""

    def __init__(self, transport: Transport) -> None:
        self.catalogue = Catalogue()
        self._transport = transport
        self._found = FleetVersions([], [])
        self._asked_about: object = None
        self._kept: dict[str, bytes] = {}
        self._turn = asyncio.Lock()

    async def follow(self, rows: Sequence[ObservedNode]) -> None:
        live = [row.member for row in usual_layout(by_name(rows)).values() if row.live and row.member.layout]
        async with self._turn:
            await self._list(live)

    async def keep_result_of(self, member: Member, rows: Sequence[ObservedNode]) -> None:
        """It is leaving, and may be the last."""
        if member.id not in {row.member.id for row in usual_layout(by_name(rows)).values()}:
            return
        async with self._turn:
            if member.result and member.result.sha256 not in self._kept:
                await self._list([member])
                current = [each for each in self.catalogue.versions if each.sha256 == member.result.sha256]
                with contextlib.suppress(GossipError):
                    for version in current:
                        self._kept = {version.sha256: await self.model(version)}

    def stored(self, live: Sequence[Member]) -> tuple[str, ...]:
        """The versions that can be had now."""
        ids = {each.id for each in live}
        return tuple(
            sha256
            for sha256 in self.catalogue.stored
            if sha256 in self._kept or any(each.id in ids for each in self._found.storing(sha256))
        )

    async def model(self, version: Version) -> bytes:
        """Raises GossipError."""
        if version.sha256 in self._kept:
            return self._kept[version.sha256]
        return (
            await fetch_version(self._transport, self._found.storing(version.sha256), version, False)
        ).data

    async def _list(self, members: Sequence[Member]) -> None:
        about = {(each.id, each.version, each.last_version, each.result) for each in members}
        if members and about != self._asked_about:
            found = await fleet_versions(self._transport, members)
            if found.answers:
                self._found, self.catalogue, self._asked_about = found, found.merged(), about
