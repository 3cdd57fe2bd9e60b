"""Comparing our model with a peer's that differs. A row holds only a digest of the layout."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Callable

from gossipfl.errors import PeerError
from gossipfl.net.transport import HANDSHAKE_SECONDS, Channel, Target, Transport, request
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.model.enrolment import PeerLayout
from gossipfl.node.runtime import Runtime
from gossipfl.protocol import messages
from gossipfl.protocol.handshake import leads
from gossipfl.protocol.messages import MAX_MESSAGE_BYTES, Adapts, Describe
from gossipfl.protocol.records import Member
from gossipfl.weights.layout import Layout

_RETRY_SECONDS = 2.0


class LayoutCheck:
    """Swaps whole layouts with each node whose digest is not ours. One of the two adapts, or both warn."""

    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        transport: Transport,
        layout: Layout,
        timeout: float,
        adapts_to: Callable[[PeerLayout], bool] | None = None,
    ) -> None:
        self.to_adapt_to: tuple[PeerLayout, ...] = ()
        self._runtime, self._fleet, self._transport = runtime, fleet, transport
        self._layout, self._timeout, self._adapts_to = layout, timeout, adapts_to
        self._compared: dict[str, tuple[object, ...]] = {}  # by peer, what the outcome depended on
        self._adapting: dict[str, str] = {}  # by peer, the layout that it is about to change
        self._warned: dict[str, str] = {}  # by peer, of which layout

    def uncompared(self) -> list[Member]:
        known = ("", self._fleet.me.layout)
        roster = self._fleet.roster()
        others = roster.callable(member for member in roster.live if member.layout not in known)
        return [member for member in others if self._compared.get(member.id) != self._terms(member)]

    def settled(self) -> bool:
        """Whether no peer is still to be compared with, or to come to our layout."""
        live = self._fleet.roster().live if self._adapting else ()
        adapting = any(
            each.layout in ("", self._adapting[each.id]) for each in live if each.id in self._adapting
        )
        return bool(self.to_adapt_to) or not (adapting or self.uncompared())

    def prune(self) -> None:
        for table in (self._compared, self._adapting, self._warned):
            for peer in table.keys() - self._fleet.roster().live_ids:
                del table[peer]

    async def compare_with_newcomers(self) -> None:
        for member in self.uncompared():
            with contextlib.suppress(PeerError):
                async with self._transport.open(Target.of(member)) as channel:
                    ours = Describe(self._fleet.refresh(), self._layout)
                    await self._compare(channel, ours, await request(channel, ours, Describe, self._timeout))
        # A large fleet changes all the time, and each change would have us go through all of it.
        await (asyncio.sleep if self._fleet.roster().large else self._runtime.wait_for_change)(_RETRY_SECONDS)

    async def answer(self, channel: Channel, theirs: Describe) -> None:
        ours = Describe(self._fleet.refresh(), self._layout)
        await channel.send(messages.pack(ours))
        await self._compare(channel, ours, theirs)

    def _terms(self, member: Member) -> tuple[object, ...]:
        me = self._fleet.me
        return member.layout, member.history, member.lineage.start, me.history, me.lineage.start

    async def _compare(self, channel: Channel, ours: Describe, theirs: Describe) -> None:
        me, member, layout = ours.member, theirs.member, theirs.layout
        self._fleet.hear(member)
        unrelated, differs = me.lineage.start != member.lineage.start, member.layout != me.layout
        peer = PeerLayout(member.node, layout.classes, layout.recipe, unrelated and leads(member, me))
        we_would = bool(differs and self._adapts_to and self._adapts_to(peer))
        await channel.send(messages.pack(Adapts(we_would)))
        they_would = messages.expect(
            Adapts, await channel.receive(MAX_MESSAGE_BYTES, HANDSHAKE_SECONDS)
        ).would
        self._compared[member.id] = self._terms(member)
        # A model that is to be replaced adapts first, so that we gain only classes that its data has.
        if we_would and not (they_would and unrelated and not peer.prevails):
            self.to_adapt_to = (*(each for each in self.to_adapt_to if each != peer), peer)
            self._fleet.refresh()
        elif they_would:
            self._adapting[member.id] = member.layout
        elif differs and self._warned.get(member.id) != member.layout:
            self._warned[member.id] = member.layout
            differences = " ".join(self._layout.differences(layout, member.node))
            self._runtime.log.warning(
                "layouts differ",
                peer=member.node,
                detail=f"{differences} These two nodes do not mix. Use the same model and classes on both.",
            )
        self._runtime.changed()
