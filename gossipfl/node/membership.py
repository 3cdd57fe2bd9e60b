"""Swapping member tables: with a random peer every second, and with any address that may hide a new node."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from gossipfl.errors import PeerError
from gossipfl.net.transport import Channel, RefusedError, Target
from gossipfl.node.context import Context
from gossipfl.protocol import messages
from gossipfl.protocol.members import FORGET_SECONDS, SWAP_SECONDS
from gossipfl.protocol.messages import MAX_MEMBERS, Sync
from gossipfl.protocol.records import Member, State

_FANOUT = 8  # peers told at once of a change; the usual swaps carry it on from there
_CONTACTS_PER_ROUND = 4
_LONELY_SECONDS = 15.0


@dataclass
class _Contact:
    """An address from mDNS or --peer. It is dialled whenever the node last found there is not live."""

    target: Target
    found: str = ""
    tried_at: float | None = None


class Membership:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._contacts = {str(at): _Contact(Target("", (at,))) for at in context.options.peer}
        self._swapping: set[Target] = set()
        self._live: dict[str, Member] = {}
        self._ever_met = False
        self.peer_names: tuple[str, ...] = ()  # for other threads to read

    @property
    def introduced(self) -> bool:
        """Whether each known address has had its first try."""
        return all(contact.tried_at is not None for contact in self._contacts.values())

    def hint(self, target: Target) -> None:
        known = self._contacts.get(target.id)
        if (known and known.target == target) or (not known and len(self._contacts) >= MAX_MEMBERS):
            return
        contact = self._contacts[target.id] = _Contact(target, found=target.id)
        self._context.spawn(self._try_contact(contact))

    async def round(self) -> None:
        context, table = self._context, self._context.fleet.table
        now = context.now()
        table.forget_old(now)
        for group in (table.live(now), table.suspect(now), table.dead(now)):
            if group:
                context.spawn(self._tell(context.rng.choice(group)))
        for contact in self._due_contacts():
            context.spawn(self._try_contact(contact))
        if not self._ever_met and now - context.started > _LONELY_SECONDS:
            self._ever_met = True
            context.log.info(
                "no peers yet",
                detail="If others are running, this network may drop multicast: name one with --peer HOST.",
            )
        await asyncio.sleep(SWAP_SECONDS * context.rng.uniform(0.8, 1.2))

    def announce(self) -> list[asyncio.Future[None]]:
        """Spreads a change in our row now, rather than within a few seconds."""
        context = self._context
        live = context.live()
        chosen = context.rng.sample(live, min(len(live), _FANOUT))
        return [context.spawn(self._tell(member, urgent=True)) for member in chosen]

    async def answer(self, channel: Channel, sync: Sync) -> None:
        self._hear(sync)
        await channel.send(messages.pack(self._our_table()))

    def note_changes(self) -> None:
        context = self._context
        live = {member.id: member for member in context.live()}
        for member in (live[key] for key in live.keys() - self._live.keys()):
            self._ever_met = True
            context.log.info("peer found", peer=member.node, address=[*member.addresses[:1]], peers=len(live))
        gone = self._live.keys() - live.keys()
        for member in context.fleet.table.everyone() if gone else ():
            if member.id in gone and member.state is State.LEFT:
                context.log.info("peer left", peer=member.node, peers=len(live))
            elif member.id in gone and not any(member.node == other.node for other in live.values()):
                context.log.warning(
                    "peer lost", peer=member.node, detail="It stopped answering. Training goes on."
                )
        self._live = live
        self.peer_names = tuple(sorted(member.node for member in context.peers()))

    def _due_contacts(self) -> list[_Contact]:
        now, table = self._context.now(), self._context.fleet.table
        left = {member.id for member in table.everyone() if member.state is State.LEFT}
        self._contacts = {key: c for key, c in self._contacts.items() if c.target.id not in left}
        due = [contact for contact in self._contacts.values() if contact.found not in self._live]
        due.sort(key=lambda contact: now - FORGET_SECONDS if contact.tried_at is None else contact.tried_at)
        return [c for place, c in enumerate(due) if place < _CONTACTS_PER_ROUND or c.tried_at is None]

    async def _try_contact(self, contact: _Contact) -> None:
        if contact.target in self._swapping:
            return
        known = set(self._live)
        try:
            sender = await self._swap(contact.target)
            contact.found = sender.id
            if not contact.target.id:
                self._context.transport.remember(sender.id, contact.target.endpoints[0])
                if self._live.keys() - known - {sender.id}:
                    self.announce()  # the nodes just revealed have not heard of us
        except RefusedError as error:
            self._context.warn_once("peer refused", str(error))
        except PeerError as error:
            if not contact.target.id and contact.tried_at is None:
                self._context.log.info("peer not reached yet", detail=f"{error}; trying again every second.")
        finally:
            contact.tried_at = self._context.now()

    async def _tell(self, member: Member, *, urgent: bool = False) -> None:
        target = Target.of(member)
        if urgent or target not in self._swapping:
            try:
                await self._swap(target)
            except PeerError as error:
                self._context.log.debug("swap failed", peer=member.node, detail=str(error))

    async def _swap(self, target: Target) -> Member:
        self._swapping.add(target)
        try:
            async with self._context.transport.open(target) as channel:
                sync = await self._context.request(channel, self._our_table(), Sync)
        finally:
            self._swapping.discard(target)
        if not sync.sightings:
            raise PeerError("it sent an empty member table")
        self._hear(sync)
        return sync.sightings[0].member

    def _our_table(self) -> Sync:
        self._context.refresh()
        return self._context.fleet.sync(self._context.now())

    def _hear(self, sync: Sync) -> None:
        self._context.fleet.hear_sync(sync, self._context.now())
        self._context.refresh()
        self._context.changed()
        self.note_changes()
