"""The dashboard of a node with --dashboard."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Awaitable, Callable, Iterator, Mapping

from gossipfl.net.loop_thread import LoopThread
from gossipfl.net.transport import Transport
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.reports.journal import JournalKeeper
from gossipfl.node.runtime import Runtime
from gossipfl.observe.dashboard.history import NodeHistory
from gossipfl.observe.dashboard.rows import Source
from gossipfl.observe.dashboard.server import Dashboard
from gossipfl.observe.logs import Log
from gossipfl.observe.observed_node import DEAD, ObservedNode
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.records import State
from gossipfl.remote.dashboard import dashboard_config
from gossipfl.remote.follower import JournalFollower

FleetModel = Callable[[], Awaitable[bytes]]


class _NodeSource(Source):
    """Feeds the dashboard from the node's own member table."""

    def __init__(self, fleet: Fleet, model: FleetModel, follower: JournalFollower) -> None:
        self.own_id = fleet.me.id
        self._fleet, self._model = fleet, model
        self._had_model, self._follower = False, follower

    def rows(self) -> list[ObservedNode]:
        me, dead = self._fleet.refresh(), {member.id for member in self._fleet.dead()}
        others = [
            ObservedNode(seen.member, DEAD if seen.member.id in dead else seen.member.state.value, seen.age)
            for seen in self._fleet.sightings()
        ]
        return [ObservedNode(me, me.state.value, 0.0), *others]

    def not_ready_reason(self) -> str:
        """A node that enrols again between two rounds is starting for a moment, and stays ready."""
        state = self._fleet.me.state
        self._had_model |= state is not State.STARTING
        return "leaving" if state is State.LEFT else "" if self._had_model else "no model yet"

    def histories(self) -> Mapping[str, NodeHistory]:
        return self._follower.histories

    async def model(self) -> bytes:
        return await self._model()


@contextlib.contextmanager
def serving_probes(options: NodeOptions, log: Log) -> Iterator[None]:
    """A node that watches may wait for days for its first data, and is healthy meanwhile."""
    dashboard = Dashboard(
        dashboard_config(options), Source(), lambda error: log.error("internal error", exc_info=error)
    )
    with contextlib.closing(LoopThread(log)) as thread:
        thread.start(dashboard.start()).result()
        try:
            yield
        finally:
            thread.start(dashboard.close()).result()


async def open_dashboard(
    options: NodeOptions,
    runtime: Runtime,
    fleet: Fleet,
    model: FleetModel,
    transport: Transport,
    journal: JournalKeeper,
) -> Dashboard:
    """The caller closes it."""
    follower = JournalFollower(transport)
    source = _NodeSource(fleet, model, follower)
    dashboard = Dashboard(dashboard_config(options), source, runtime.report_fault)

    async def follow() -> None:
        try:
            await follower.follow(source.rows(), journal.answer)
            await dashboard.refresh()
        except asyncio.CancelledError:
            await follower.close()
            raise

    await dashboard.start()
    token = {"token_file": str(dashboard.token_file)} if dashboard.token else {}
    runtime.log.info("dashboard up", url=dashboard.url, **token)
    runtime.repeat(follow)
    return dashboard
