"""One process's membership of a fleet, from coming up to leaving."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Callable, Collection, Protocol

from msgspec.structs import replace

from gossipfl.errors import PeerError
from gossipfl.net.gate import Gate, GuardedTransport
from gossipfl.net.signing import Signer
from gossipfl.net.transport import Channel, Handler, Transport
from gossipfl.node.heat import Heat
from gossipfl.node.mailbox import Mailbox, Status
from gossipfl.node.members.calls import WatchedTransport
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.members.gossip import Gossip
from gossipfl.node.members.recipe import Decide, RecipeAgreement
from gossipfl.node.model.resume import Opening
from gossipfl.node.orders import Orders
from gossipfl.node.reports.activity import ActivityReporter
from gossipfl.node.reports.crash_dump import CrashReporter
from gossipfl.node.reports.journal import JournalKeeper
from gossipfl.node.run import Carried, Run
from gossipfl.node.runtime import Runtime
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol import messages
from gossipfl.protocol.activity import MAX_DETAIL, Activity, clipped
from gossipfl.protocol.board import Board
from gossipfl.protocol.journal import Journal
from gossipfl.protocol.members import MemberTable
from gossipfl.protocol.messages import (
    Answer,
    Catalogue,
    Command,
    Describe,
    Fetch,
    Grant,
    Introduce,
    Offer,
    Receipt,
    Rollback,
    Scores,
    Sync,
    TaskInfo,
)
from gossipfl.protocol.records import Member, State
from gossipfl.protocol.sources import current_holders, serves_versions, sources, to_average
from gossipfl.remote.queries import fetch_model
from gossipfl.store.checkpoints import Totals
from gossipfl.store.folder import StateFolder

if TYPE_CHECKING:
    from gossipfl.observe.dashboard.server import Dashboard

FRESH_SECONDS = 120.0  # nodes started with --fresh within this time of each other count as started together
_TICK_SECONDS = 0.5
_ACTIVITY_SECONDS = 1.0
_GOODBYE_SECONDS = 1.0
_CALLERS_SECONDS = 1.5


class Network(Protocol):
    """Who and where a host is, and its way to the others: real sockets, or the simulator's stand-in."""

    id: str
    node: str
    addresses: tuple[str, ...]
    port: int
    signer: Signer

    @property
    def transport(self) -> Transport: ...

    @property
    def bytes_sent(self) -> int: ...

    async def start(self, handle: Handler, fleet: Fleet, gossip: Gossip) -> None:
        """From now on, calls go to `handle` and discovered nodes to `gossip.hint`."""

    def shut_out(self, revoked: Collection[str]) -> None:
        """Ends these devices' connections, and makes no more."""

    async def close(self) -> None: ...


class Host:
    """Owns the network with its identity, the member table, the dispatch of messages and at most one `Run`.

    A node with a built-in task is a member before it has a model, as the members agree on what that is.
    """

    def __init__(
        self,
        options: NodeOptions,
        runtime: Runtime,
        network: Network,
        mailbox: Mailbox,
        folder: StateFolder,
        task: TaskInfo,
    ) -> None:
        self.run: Run | None = None
        table = MemberTable(network.id)
        self.fleet = fleet = Fleet(network.id, table, runtime.now, self._build_row)
        self._options = options
        self._runtime = runtime
        self._network = network
        self._mailbox = mailbox
        self._folder = folder
        self._orders = orders = Orders(
            runtime,
            mailbox,
            folder,
            network.signer,
            options.name,
            network.node,
            network.id,
            network.shut_out,
            self._follow_orders,
        )
        refused = partial(runtime.warn_once, "message refused")
        self._gate = gate = Gate(network.signer, orders.book, runtime.now, lambda: fleet.me, refused)
        self._transport = transport = WatchedTransport(GuardedTransport(network.transport, gate), fleet)
        self._gossip = Gossip(runtime, fleet, table, transport, options, orders)
        self._journal = JournalKeeper(runtime, folder.metrics)
        self._recipe = RecipeAgreement(runtime, fleet, transport, self._gossip, options, task)
        self._heat = Heat(runtime, mailbox, options.max_temperature)
        self._activity = ActivityReporter(fleet, runtime.log)
        self._crashes = CrashReporter(options, runtime.log, mailbox)
        self._dashboard: Dashboard | None = None
        self._counter = 0
        self._leaving = self._data_changed = False
        self._failure = ""
        self._carried = Carried(Totals())
        runtime.on_fault(self.dump_crash)
        fleet.refresh()

    async def start(self, read_sensors: Callable[[], Board] | None = None) -> None:
        if read_sensors:
            self._heat.watch(read_sensors, lambda: self.run.advance() if self.run else None)
        if self._options.dashboard:
            from gossipfl.node.reports.dashboard import open_dashboard  # other nodes are spared its imports

            self._dashboard = await open_dashboard(
                self._options, self._runtime, self.fleet, self._fleet_model, self._transport, self._journal
            )
        await self._network.start(self.handle, self.fleet, self._gossip)
        for task in (self._gossip.swap_tables, self._tick, self.report_activity):
            self._runtime.repeat(task)

    async def agree_on_task(self, decide: Decide) -> TaskInfo:
        return await self._recipe.agree(decide)

    def offer_task(self, task: TaskInfo) -> None:
        self._recipe.offer(task)

    def begin_run(self, opening: Opening) -> Run:
        network = self._network
        self.run = Run(
            self._options,
            self._runtime,
            self._mailbox,
            self.fleet,
            self._gossip,
            self._transport,
            opening,
            self._folder,
            self._carried,
            self._orders.book,
            bytes_sent=lambda: network.bytes_sent,
            leaving=lambda: self._leaving,
            too_hot=lambda: self._heat.too_hot,
            data_changed=lambda: self._data_changed,
        )
        self.run.start()
        return self.run

    async def end_run(self) -> Opening:
        """For a trainer that enrols again. Returns the model as the run leaves it."""
        assert self.run
        last, self._carried = await self.run.retire()
        self.run = None
        self.fleet.refresh()
        return last

    def note_data(self, *, changed: bool) -> None:
        """Whether the trainer's data has changed since it began to read it."""
        self._data_changed = changed
        self._runtime.changed()

    async def handle(self, channel: Channel, data: bytes) -> None:
        """Carries on a conversation that a peer has opened."""
        try:
            message = messages.unpack(
                self._gate.incoming(channel.device, data) if self._gate.guards(channel) else data
            )
            channel = self._gate.guard(channel)
            refusal = (
                self._orders.take(message.order, channel.device)
                if isinstance(message, (Command, Rollback))
                else ""
            )
            if refusal or isinstance(message, Command):
                await channel.send(messages.pack(Receipt(refusal)))
            elif isinstance(message, Journal):
                await channel.send(messages.pack(self._journal.answer(message)))
            elif isinstance(message, Sync):
                await self._gossip.answer(channel, message)
            elif isinstance(message, Introduce):
                await self._recipe.answer(channel, message)
            elif not isinstance(message, (Offer, Describe, Fetch, Scores, Catalogue, Rollback)):
                raise PeerError(f"it opened with {type(message).__name__}")
            elif self.run:
                await self.run.answer(channel, message)
            elif isinstance(message, Offer):
                await channel.send(messages.pack(Answer(self.fleet.refresh(), busy=True)))
            elif isinstance(message, Fetch):
                await channel.send(messages.pack(Grant(busy=True, seconds=1.0)))
            else:
                raise PeerError("we have no model yet")
        except PeerError:
            raise
        except Exception as error:
            self._runtime.report_fault(error)
            raise PeerError("we failed to answer it") from None

    def dump_crash(self, error: BaseException) -> None:
        run_state = self.run.crash_state() if self.run else None
        self._crashes.write(error, self.fleet.me, self.fleet.sightings(), run_state)

    async def leave(self, failure: str = "") -> None:
        """Tells the fleet not to wait for us, and saves."""
        self._leaving, self._failure = True, clipped(failure, MAX_DETAIL)
        goodbyes = []
        try:
            if self.run:
                self.run.leave()
            goodbyes = self._gossip.announce()
            await self._crashes.written()
            if self.run:
                await self.run.save()
        except Exception as error:  # the caller is already on its way out, perhaps with an error of its own
            self._runtime.report_fault(error)
        if goodbyes:
            await asyncio.wait(goodbyes, timeout=_GOODBYE_SECONDS)
        if self.fleet.me.cut_off:  # those that we cannot call hear it when they next call us
            await asyncio.sleep(_CALLERS_SECONDS)
        self._note_in_journal()
        await self._journal.close(lambda: self._network.bytes_sent)
        if self._dashboard:
            await self._dashboard.show_the_end()

    async def close(self) -> None:
        if self._dashboard:
            await self._dashboard.close()
        await self._runtime.close()
        await self._network.close()

    async def report_activity(self) -> None:
        before = self._carried.counts
        counts = self.run.activity() if self.run else Activity(exchanges=before.exchanges)
        self._activity.update(counts, self._mailbox.samples, self._network.bytes_sent)
        self._note_in_journal()
        await asyncio.sleep(_ACTIVITY_SECONDS)

    def _note_in_journal(self) -> None:
        if self.run:
            self._journal.note(
                replace(self.fleet.me, activity=self._activity.latest), self.run.totals().seconds
            )

    def _build_row(self) -> Member:
        """The host's part of our row, to which a run adds its own. The trainer's `Status` is made with it."""
        options, network, mailbox, runtime = self._options, self._network, self._mailbox, self._runtime
        self._counter += 1
        cut_off, links = self.fleet.links()
        book, pause_ordered = self._orders.book, self._orders.pause_ordered
        row = Member(
            network.id,
            network.node,
            self._counter,
            network.addresses,
            network.port,
            State.LEFT if self._leaving else State.STARTING,
            fresh=options.fresh and runtime.now() - runtime.started <= FRESH_SECONDS,
            wait_for=options.wait_for,
            cut_off=cut_off,
            links=links,
            speed=mailbox.speed,
            step_seconds=mailbox.step_seconds,
            board=self._heat.board,
            activity=self._activity.latest,
            device_key=bool(network.signer.device),
            last_order=book.last_number,
            pause_ordered=pause_ordered,
            held=pause_ordered and mailbox.paused,
            failure=self._failure,
        )
        row, status = self.run.update(row) if self.run else (row, Status(self._recipe.waiting_for))
        mailbox.publish(status)
        return row

    def _follow_orders(self) -> None:
        self.fleet.refresh()
        if self.run:
            self.run.advance()
        self._gossip.announce()

    async def _tick(self) -> None:
        self._mailbox.measure(self._runtime.now())
        self.fleet.update_links()
        self.fleet.refresh()
        self._gossip.note_changes()
        self._orders.tick(self.fleet.me, self.fleet.roster().live)
        if self.run:
            self.run.tick()
        await asyncio.sleep(_TICK_SECONDS)

    async def _fleet_model(self) -> bytes:
        """What `pull` gives, from this node if it has that. Raises GossipError."""
        live = [self.fleet.refresh(), *self.fleet.live()]
        versions = serves_versions(holders := current_holders(live))
        training_together = not versions and len(to_average(live)) > 1
        if self.run and live[0] in (holders if versions else sources(live)) and not training_together:
            return await (self.run.current_file() if versions else self.run.model_file())
        ours = self.run.model_file if self.run and training_together else None
        return (
            await fetch_model(self._transport, live if ours else live[1:], {live[0].id: ours} if ours else {})
        ).data
