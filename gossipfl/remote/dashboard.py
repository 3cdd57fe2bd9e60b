"""The dashboard on a machine that does not train."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Callable, Mapping, NoReturn

from gossipfl.net import interfaces
from gossipfl.net.transport import Target
from gossipfl.observe.dashboard.history import NodeHistory
from gossipfl.observe.dashboard.rows import Source, by_name, usual_layout
from gossipfl.observe.dashboard.server import Dashboard, DashboardConfig
from gossipfl.observe.logs import Log
from gossipfl.observe.observed_node import ObservedNode
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.messages import Catalogue
from gossipfl.protocol.records import Member
from gossipfl.protocol.versions import Version
from gossipfl.remote.follower import JournalFollower, VersionFollower
from gossipfl.remote.observer import PATIENT_SECONDS, Observer
from gossipfl.remote.queries import fetch_model

_VERSION_SECONDS = 0.5


class _ObserverSource(Source):
    """Feeds the dashboard what an observer last saw."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._problems: list[str] = []
        self._journals = JournalFollower(observer.client, self._see_off)
        self._versions = VersionFollower(observer.client)
        self._rows: list[ObservedNode] = []

    async def look(self) -> None:
        self._problems = (await self._observer.poll()).problems
        await self._journals.follow(self._observer.nodes())
        self._rows = self._observer.nodes()

    async def follow_versions(self) -> NoReturn:
        while True:
            await self._versions.follow(self._rows)
            await asyncio.sleep(_VERSION_SECONDS)

    async def close(self) -> None:
        await self._journals.close()

    def rows(self) -> list[ObservedNode]:
        return self._rows

    def histories(self) -> Mapping[str, NodeHistory]:
        return self._journals.histories

    def catalogue(self) -> Catalogue | None:
        stored = self._versions.stored([row.member for row in self._rows if row.live])
        return replace(self._versions.catalogue, stored=stored) if self._versions.catalogue.versions else None

    def not_ready_reason(self) -> str:
        return "" if any(seen.live for seen in self._rows) else "no node answers"

    def problems(self) -> list[str]:
        return self._problems

    async def model(self) -> bytes:
        rows = usual_layout(by_name((await self._observer.poll(PATIENT_SECONDS)).nodes))
        return (
            await fetch_model(self._observer.client, [row.member for row in rows.values() if row.live])
        ).data

    async def version(self, version: Version) -> bytes:
        return await self._versions.model(version)

    async def _see_off(self, member: Member) -> None:
        await self._versions.keep_result_of(
            await self._observer.ask(Target.of(member)), self._observer.nodes()
        )


class _NoFleet(Source):
    """With no rows, the dashboard turns to the state folder."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    async def look(self) -> None:
        pass

    def not_ready_reason(self) -> str:
        return "no node answers"

    def problems(self) -> list[str]:
        return [self._reason]


async def serve_dashboard(
    observer: Observer, options: NodeOptions, log: Log, on_up: Callable[[Dashboard], object]
) -> NoReturn:
    """Until it is cancelled."""
    source = _ObserverSource(observer)
    versions = asyncio.ensure_future(source.follow_versions())
    try:
        await _serve(source, options, log, on_up)
    finally:
        versions.cancel()
        await source.close()


async def serve_stored_run(
    reason: str, options: NodeOptions, log: Log, on_up: Callable[[Dashboard], object]
) -> NoReturn:
    """Shows only the state folder, until it is cancelled. `reason` says why no fleet can be asked."""
    await _serve(_NoFleet(reason), options, log, on_up)


async def _serve(
    source: _ObserverSource | _NoFleet, options: NodeOptions, log: Log, on_up: Callable[[Dashboard], object]
) -> NoReturn:
    dashboard = Dashboard(
        dashboard_config(options), source, lambda error: log.error("internal error", exc_info=error)
    )
    await dashboard.start()
    try:
        on_up(dashboard)
        while True:
            await source.look()
            await dashboard.refresh()
    finally:
        await dashboard.close()


def dashboard_config(options: NodeOptions) -> DashboardConfig:
    return DashboardConfig(
        fleet=options.name,
        host=options.dashboard_host,
        port=options.dashboard_port,
        token_file=options.dashboard_token_file,
        folder=(options.project / options.name).absolute(),
        address=next(iter(interfaces.addresses(options.interface)), "127.0.0.1"),
    )
