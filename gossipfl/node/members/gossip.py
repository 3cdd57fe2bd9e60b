"""Swapping member tables: with a random peer every second, and with any address that may hide a new node."""

from __future__ import annotations

import asyncio
import contextlib
import math

from msgspec.structs import replace

from gossipfl.errors import PeerError
from gossipfl.net.transport import Channel, Endpoint, RefusedError, Target, Transport, request
from gossipfl.node.members.contacts import Contact, Contacts
from gossipfl.node.members.dns import NamedPeers
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.orders import Orders
from gossipfl.node.runtime import Runtime
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol import links, messages
from gossipfl.protocol.budget import Budget
from gossipfl.protocol.digests import read_digests
from gossipfl.protocol.members import MAX_SMALL_ROWS, SWAP_SECONDS, MemberTable
from gossipfl.protocol.messages import MAX_MEMBERS, Sighting, Sync
from gossipfl.protocol.progress import Ledger
from gossipfl.protocol.records import Member, State

_FANOUT = 8  # peers told at once of a change; the usual swaps carry it on from there
_LARGE_FANOUT = 2  # in a large fleet, where all may change at once and most are reached by the swaps anyway
_CONTACTS_PER_ROUND = 4
_MAX_NEW_CONTACTS = 4  # at a time: one that answers usually reveals the rest, and each would send them all
_MAX_LOST = 256
_LONELY_SECONDS = 15.0
_LEDGER_SECONDS = 0.03  # for each row, between whole ledgers; digests carry the counts of those in the table


class Gossip:
    """Keeps the member table fresh by anti-entropy. A run's ledger travels with it."""

    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        table: MemberTable,
        transport: Transport,
        options: NodeOptions,
        orders: Orders,
    ) -> None:
        self._runtime, self._fleet, self._transport = runtime, fleet, transport
        self._table, self._options = table, options
        self._orders, self._book = orders, orders.book
        self._order_digests: dict[str, str] = {}  # by peer, as it last gave it
        self._budget: Budget | None = None
        self._named_peers = NamedPeers(runtime, transport, options.peer, self._follow_names)
        self._contacts = Contacts(self._is_ours)
        self._swapping: set[Target] = set()
        self._live: dict[str, Member] = {}
        self._noted: list[Member] | None = None
        self._lost: dict[tuple[Endpoint, ...], None] = {}  # where dead nodes were; the next to try first
        self._trying = 0  # of the new contacts
        self._ever_met = False
        self._ledger_sent_at = -math.inf

    @property
    def contacts_tried(self) -> bool:
        """Whether each known address has had its first try, or needs none."""
        unmet = self._contacts.unmet(self._live)
        return self._named_peers.looked_up and all(contact.tried_at is not None for contact in unmet)

    def carry_ledger(self, budget: Budget | None) -> None:
        self._budget = budget

    def hint(self, target: Target) -> None:
        self._contacts.hint(target, self._live)
        self._try_new()

    async def swap_tables(self) -> None:
        runtime, table, now = self._runtime, self._table, self._fleet.now()
        table.forget_old(now)
        live, dead = self._fleet.roster().live, table.dead(now)
        if dead or self._lost:
            dead = self._seek_lost(live, dead)
        for group in (*self._groups_of_live(), table.suspect(now), dead):
            if group:
                runtime.spawn(self._tell(runtime.rng.choice(group)))
        self._named_peers.look_up_due(alone=not live)
        self._try_new()
        for contact in self._due_contacts():
            self._try(contact)
        if not self._ever_met and now - runtime.started > _LONELY_SECONDS:
            self._ever_met = True
            runtime.log.info(
                "no peers yet",
                detail="If others are running, this network may drop multicast: name one with --peer HOST.",
            )
        await asyncio.sleep(SWAP_SECONDS * runtime.rng.uniform(0.8, 1.2))

    def announce(self) -> list[asyncio.Future[None]]:
        """Spreads a change in our row now, rather than within a few seconds."""
        self._fleet.refresh()
        runtime, live = self._runtime, self._fleet.roster().callable(self._fleet.live())
        fanout = _LARGE_FANOUT if len(live) > MAX_SMALL_ROWS else _FANOUT
        chosen = runtime.rng.sample(live, min(len(live), fanout))
        chosen += [member for member in self._linked(live) if member not in chosen]
        return [runtime.spawn(self._tell(member, urgent=True)) for member in chosen]

    async def answer(self, channel: Channel, sync: Sync) -> None:
        lacking = self._hear(sync)
        reply = self._our_table(lacking if sync.partial else None, with_digests=bool(sync.digests))
        await channel.send(messages.pack(self._with_orders(reply, sync.order_digest)))

    def note_changes(self) -> None:
        """Logs who has come and gone, and wakes whatever waits for the fleet to change."""
        runtime, roster = self._runtime, self._fleet.roster()
        if roster.live is self._noted:
            return
        live, self._noted = {member.id: member for member in roster.live}, roster.live
        for member in (member for member in roster.live if member.id not in self._live):
            self._ever_met = True
            runtime.log.info("peer found", peer=member.node, address=[*member.addresses[:1]], peers=len(live))
        gone = self._live.keys() - live.keys()
        names = {member.node for member in roster.live} if gone else ()
        for member in self._table.everyone() if gone else ():
            if member.id in gone and member.state is State.LEFT:
                runtime.log.info("peer left", peer=member.node, peers=len(live))
                if self._fleet.me.cut_off:  # it lingers, and may hold the last news of those we cannot call
                    runtime.spawn(self._tell(member))
            elif member.id in gone and member.node not in names and member.node not in self._book.revoked:
                runtime.log.warning(
                    "peer lost", peer=member.node, detail="It stopped answering. Training goes on."
                )
        self._live = live
        runtime.changed()

    def _groups_of_live(self) -> list[list[Member]]:
        """One of each is called. Where not all can be, news goes over every link, as it has far to go."""
        fleet, roster = self._fleet, self._fleet.roster()
        if roster.large and not roster.partly_linked:
            return [roster.live]
        unreached = [member for member in roster.live if not fleet.has_reached(member.id)]
        untried = roster.callable(member for member in unreached if Target.of(member) not in self._swapping)
        reached = [member for member in roster.live if fleet.has_reached(member.id)]
        return [*([member] for member in self._linked(reached)), reached, untried or unreached]

    def _linked(self, members: list[Member]) -> list[Member]:
        me = self._fleet.me
        return [member for member in members if links.linked(me, member)] if me.links else []

    def _seek_lost(self, live: list[Member], dead: list[Member]) -> list[Member]:
        """Tries one place where a node was, and returns the dead that are worth asking for by id.

        A partition may outlast the other side's rows, or its processes, but seldom its addresses.
        """
        present = (self._fleet.me, *live)
        hosts = {address for member in present for address in member.addresses}
        places = {(member.addresses, member.port) for member in present if member.addresses}
        cut_off = [member for member in dead if not hosts.issuperset(member.addresses)]
        for member in cut_off[-_MAX_LOST:]:
            self._lost.setdefault(Target.of(member).endpoints)
        lost = [place for place in self._lost if not hosts.issuperset(at.host for at in place)][-_MAX_LOST:]
        self._lost = dict.fromkeys([*lost[1:], *lost[:1]])
        if lost:
            self._runtime.spawn(self._try_place(Target("", lost[0])))
        return [member for member in dead if (member.addresses, member.port) not in places]

    def _is_ours(self, place: Endpoint) -> bool:
        me = self._fleet.me
        # With no --interface we listen on all of loopback, where Debian puts a machine's own name.
        loopback = place.host.startswith("127.") and not self._options.interface
        return place.port == me.port and (place.host in me.addresses or loopback)

    def _follow_names(self) -> None:
        self._contacts.name(self._named_peers.places())
        self._try_new()

    def _due_contacts(self) -> list[Contact]:
        due = self._contacts.unmet(self._live)
        if not due:
            return []
        table = self._table
        due = [c for c in self._contacts.forget_gone(due, table.everyone()) if c.target not in self._swapping]
        due.sort(key=lambda contact: -math.inf if contact.tried_at is None else contact.tried_at)
        return due[: 1 if table.large else _CONTACTS_PER_ROUND]

    def _try_new(self) -> None:
        """A large fleet leaves that to the newcomer and the rounds, or all would dial it at once."""
        if self._table.large:
            self._contacts.skip_new()
        while self._trying < _MAX_NEW_CONTACTS and (contact := self._contacts.next_new(self._live)):
            self._try(contact)

    def _try(self, contact: Contact) -> None:
        if contact.target not in self._swapping:
            self._swapping.add(contact.target)
            self._trying += contact.tried_at is None
            self._runtime.spawn(self._try_contact(contact))

    async def _try_place(self, target: Target) -> None:
        if target not in self._swapping:
            with contextlib.suppress(PeerError):  # by now, it may be anyone's address
                await self._swap(target)

    async def _try_contact(self, contact: Contact) -> None:
        known = set(self._live)
        try:
            sender = await self._swap(contact.target)
            self._contacts.note_found(contact, sender.id)
            if not contact.target.id:
                self._transport.remember(sender.id, contact.target.endpoints[0])
                if self._live.keys() - known - {sender.id}:
                    self.announce()  # the nodes just revealed have not heard of us
        except RefusedError as error:
            self._runtime.warn_once("peer refused", str(error))
        except PeerError as error:
            if not contact.target.id and contact.tried_at is None:
                detail = f"{error}; trying again every second."
                self._runtime.log.info("peer not reached yet", peer=contact.name, detail=detail)
        finally:
            if contact.tried_at is None:
                self._trying -= 1
                self._runtime.changed()  # this may have been the last first try
            self._contacts.note_tried(contact, self._runtime.now())
        self._try_new()

    async def _tell(self, member: Member, *, urgent: bool = False) -> None:
        target = Target.of(member)
        if urgent or target not in self._swapping:
            try:
                await self._swap(target)
            except PeerError as error:
                self._runtime.log.debug("swap failed", peer=member.node, detail=str(error))

    async def _swap(self, target: Target) -> Member:
        runtime, timeout = self._runtime, self._options.timeout
        self._swapping.add(target)
        began = runtime.now()
        try:
            async with self._transport.open(target) as channel:
                large = self._table.large
                ours = self._with_orders(
                    self._our_table([] if large else None), self._order_digests.get(target.id)
                )
                sync = await request(channel, ours, Sync, timeout)
                if not sync.sightings:
                    raise PeerError("it sent an empty member table")
                lacking = self._hear(sync)
                if large and not sync.partial:  # a node that knows no digests has seen only our own row
                    self._hear(
                        await request(
                            channel,
                            self._with_orders(self._our_table(None), sync.order_digest),
                            Sync,
                            timeout,
                        )
                    )
                elif lacking:
                    rows = self._with_orders(self._our_table(lacking, with_digests=False), sync.order_digest)
                    self._hear(await request(channel, rows, Sync, timeout))
        finally:
            self._swapping.discard(target)
        sender, seconds = sync.sightings[0].member, round(runtime.now() - began, 4)
        runtime.log.debug("heartbeat", peer=sender.node, rows=len(sync.sightings), seconds=seconds)
        return sender

    def _our_table(self, rows: list[Sighting] | None, *, with_digests: bool = True) -> Sync:
        """With only these rows, unless they are None."""
        ours, table, now = Sighting(self._fleet.refresh(), 0.0), self._table, self._fleet.now()
        ledger = self._budget.ledger if self._budget and not ours.member.result else Ledger()
        if rows is None:
            return Sync((ours, *table.sightings(now)), ledger)
        if now - self._ledger_sent_at >= _LEDGER_SECONDS * len(table):
            self._ledger_sent_at = now
        elif 2 * len(rows) <= len(table):  # a reader that lacks most rows is likely to lack the ledger too
            ledger = Ledger()
        return Sync((ours, *rows), ledger, partial=True, digests=table.digests(now) if with_digests else b"")

    def _with_orders(self, sync: Sync, their_digest: str | None) -> Sync:
        book = self._book
        return replace(
            sync, order_digest=book.digest, orders=() if their_digest == book.digest else book.signed()
        )

    def _hear(self, sync: Sync) -> list[Sighting]:
        """Returns the rows that the sender lacks, if it sent digests."""
        fleet, digests = self._fleet, read_digests(sync.digests) if sync.digests else None
        if not sync.sightings:
            self._orders.hear(sync.orders, "An observer")
            return []
        table, now, sender = self._table, fleet.now(), sync.sightings[0].member
        if len(self._order_digests) >= MAX_MEMBERS:
            self._order_digests.clear()
        self._order_digests[sender.id] = sync.order_digest
        self._orders.hear(sync.orders, sender.node)
        news = [each.member for each in sync.sightings if table.merge(each.member, each.age, now)]
        if self._budget:
            self._budget.hear(fleet.me, news, sender, sync.ledger)
        lacking = [] if digests is None else table.compare(digests, sender.id, now)
        fleet.refresh()
        self.note_changes()
        return lacking
