"""Agreeing on a built-in task's classes and recipe, before any node has a model."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Callable, List

from gossipfl.errors import PeerError
from gossipfl.net.transport import HANDSHAKE_SECONDS, Channel, Target, Transport, request
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.members.gossip import Gossip
from gossipfl.node.runtime import Runtime
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol import lifecycle, messages
from gossipfl.protocol.handshake import leader
from gossipfl.protocol.messages import Introduce, TaskInfo
from gossipfl.protocol.records import Member, State

_ASK_SECONDS = 0.15
_GATHER_SECONDS = 3.0  # for devices started together to appear, before the class list is fixed
_MAX_ASKED = 64  # at a time

Decide = Callable[[List[TaskInfo]], TaskInfo]  # given ours and then our peers', returns the agreed one


class RecipeAgreement:
    """Owns what this node tells others about its task."""

    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        transport: Transport,
        gossip: Gossip,
        options: NodeOptions,
        ours: TaskInfo,
    ) -> None:
        self.waiting_for = ""
        self._runtime, self._fleet, self._transport = runtime, fleet, transport
        self._gossip, self._options, self._ours = gossip, options, ours

    def offer(self, agreed: TaskInfo) -> None:
        self._ours = agreed

    async def agree(self, decide: Decide) -> TaskInfo:
        """Takes the fleet's recipe if it has one. Otherwise one of the nodes present decides for all."""
        fleet, now = self._fleet, self._runtime.now
        heard: dict[str, tuple[Member, TaskInfo]] = {}
        asked_at: dict[str, float] = {}
        while True:
            live = sorted(
                fleet.roster().callable(fleet.live()), key=lambda member: (member.id in heard, member.id)
            )
            for member in live:
                asked_at.setdefault(member.id, now())
            await asyncio.gather(*(self._ask(member, heard) for member in live[:_MAX_ASKED]))

            # With no await from here on, no peer can decide unseen between our look and our own decision.
            live, self.waiting_for = fleet.live(), ""
            present = [heard[member.id] for member in live if member.id in heard]
            if self._options.fresh:  # the old fleet's recipe is what the user wants to be rid of
                present = [(member, task) for member, task in present if member.fresh or not task.recipe]
            agreed = [(member, task) for member, task in present if task.recipe]
            if agreed:
                return heard[leader([member for member, _ in agreed]).id][1]
            all_heard = all(
                member.id in heard or now() - asked_at.get(member.id, now()) > HANDSHAKE_SECONDS
                for member in fleet.roster().callable(live)
            )
            others = [
                (member, task) for member, task in present if task.summary and member.state is State.STARTING
            ]
            our_turn = all(
                (not self._ours.insists, fleet.me.id) < (not task.insists, member.id)
                for member, task in others
            )
            if all_heard and our_turn and self._gathered(1 + len(live)):
                self._ours = decide([self._ours, *(task for _, task in others)])
                return self._ours
            await asyncio.sleep(_ASK_SECONDS)

    async def answer(self, channel: Channel, theirs: Introduce) -> None:
        self._fleet.hear(theirs.member)
        await channel.send(messages.pack(Introduce(self._fleet.refresh(), self._ours)))

    def _gathered(self, present: int) -> bool:
        runtime, options = self._runtime, self._options
        if options.wait_for == 1:
            return runtime.now() >= lifecycle.discovery_ends(
                runtime.started,
                _GATHER_SECONDS,
                no_mdns=options.no_mdns,
                contacts_tried=self._gossip.contacts_tried,
            )
        if present < options.wait_for and runtime.now() > runtime.started + lifecycle.DISCOVERY_SECONDS:
            reason = lifecycle.missing_nodes(options.wait_for, present)
            self.waiting_for = reason.detail
            runtime.remind(reason.event, reason.detail, lifecycle.REMIND_SECONDS)
        return present >= options.wait_for

    async def _ask(self, member: Member, heard: dict[str, tuple[Member, TaskInfo]]) -> None:
        with contextlib.suppress(PeerError):
            async with self._transport.open(Target.of(member)) as channel:
                ours = Introduce(self._fleet.refresh(), self._ours)
                reply = await request(channel, ours, Introduce, self._options.timeout)
            self._fleet.hear(reply.member)
            heard[member.id] = (reply.member, reply.task_info)
