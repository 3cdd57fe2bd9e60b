"""Choosing a partner, and the handshake."""

from __future__ import annotations

import gc
import math
from typing import Callable, Mapping

from msgspec.structs import replace

from gossipfl.errors import PeerError
from gossipfl.learning.pace import Pace, training_lost
from gossipfl.learning.rule import Rule
from gossipfl.net.transport import Channel, Target, Transport, request
from gossipfl.node.exchange.closing import ClosingLinks
from gossipfl.node.exchange.conversation import Conversation
from gossipfl.node.exchange.mixes import Mixed, Mixes
from gossipfl.node.exchange.slots import Slot, Slots
from gossipfl.node.exchange.transfer import Transfers
from gossipfl.node.mailbox import Mailbox
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.model.ancestry import Ancestry
from gossipfl.node.runtime import Runtime
from gossipfl.protocol import messages
from gossipfl.protocol.budget import Budget
from gossipfl.protocol.handshake import Intent, dialler_share, our_side_leads, plan
from gossipfl.protocol.messages import Answer, MixTerms, Offer
from gossipfl.protocol.neighbours import Partners
from gossipfl.protocol.records import Member, State
from gossipfl.protocol.roster import Roster
from gossipfl.protocol.work import Contribution

IDLE_SECONDS = 0.25
_RETRY_SECONDS = 0.05
BUSY_SECONDS = 0.01  # the least before a busy peer is asked again
_CONNECT_GRACE_SECONDS = 0.25  # a dial that takes longer goes on beside the next
_TURN_INTERVALS = 3  # for another neighbour to become free, before the last partner is mixed with again
_GIVE_SECONDS = 1.0  # a node that lacks a model normally asks; offering ours is for those that cannot
FOLLOW_SECONDS = 0.2  # a follower's exchanges cost a trainer's time and teach it nothing
_NO_REFERENCE_REST = 8  # times the usual, for a follower whose reference is not kept
_FIRST_CONTACT_DISCOUNT = 4  # a dense one has that many times the usual bytes
_LARGE_TRANSFER_BYTES = 2**20  # the user is told when one breaks


class Exchanges:
    """Decides whom to dial and whom to answer, and when, and holds the handshake."""

    def __init__(
        self,
        runtime: Runtime,
        mailbox: Mailbox,
        fleet: Fleet,
        transport: Transport,
        budget: Budget,
        ancestry: Ancestry,
        rule: Rule,
        mixes: Mixes,
        transfers: Transfers,
        timeout: float,
        *,
        reconcile: Callable[[], object],
        on_model_taken: Callable[[], object],
        announce: Callable[[], object],
    ) -> None:
        self.failure = ""  # of the last attempt, for the dashboard
        self.closed = False
        self._runtime, self._mailbox, self._fleet, self._transport = runtime, mailbox, fleet, transport
        self._budget, self._ancestry, self._rule, self._timeout = budget, ancestry, rule, timeout
        self._mixes, self._transfers = mixes, transfers
        self._reconcile, self._on_model_taken, self._announce = reconcile, on_model_taken, announce
        self._partners, self._pace = Partners(runtime.rng), Pace()
        self._slots = Slots(runtime.now, fleet.running_time)
        self._closing = ClosingLinks(fleet.running_time, self._slots, self._partners, timeout)
        self._dialling: set[str] = set()
        self._gave_at = runtime.now()
        self._mixed_at, self._last_partner = -math.inf, ""
        self._pulled_at = -math.inf
        self._suspensions = 0
        self._last_seconds = 0.0
        self._charged = (0.0, mailbox.cpu_seconds)  # the CPU time of the loop and of the trainer's jobs
        self._last_first_contact = ""  # the last partner, if that was a first contact

    @property
    def moving_whole_model(self) -> bool:
        return any(slot.agreed for slot in self._slots.all(Intent.TAKE, Intent.GIVE))

    @property
    def whole_model_seconds(self) -> float:
        return self._slots.whole_model_seconds

    @property
    def slowest_seconds(self) -> float:
        """How long an exchange may take here, going by the last and the present ones."""
        return max([self._last_seconds, *(self._runtime.now() - slot.since for slot in self._slots.all())])

    @property
    def quiet_seconds(self) -> float:
        """Since a mix that moves our model was last under way."""
        under_way = any(slot.agreed and slot.max_share for slot in self._slots.all(Intent.MIX))
        return 0.0 if under_way else self._runtime.now() - self._pulled_at

    def unsettled(self, roster: Roster, *, closing: bool) -> bool:
        return self._closing.update(roster, closing=closing)

    def suspend_mixing(self) -> None:
        """For making a version, which a mix would miss."""
        self._suspensions += 1

    async def abort_mixes(self, reason: str) -> None:
        """With mixing suspended, no pull lands after this. It would be overwritten, and be in no version."""
        slots = [slot for slot in self._slots.all() if slot.intent is Intent.MIX or not slot.agreed]
        for slot in slots:
            slot.channel.abort(reason)
        await self._slots.until_closed(slots)
        self._mixes.drop_references()

    def resume_mixing(self) -> None:
        self._suspensions -= 1

    def close(self) -> None:
        self.closed = True
        self.abort("this node is leaving")

    def abort(self, reason: str) -> None:
        for slot in self._slots.all():
            slot.channel.abort(reason)

    async def until_free(self) -> None:
        await self._slots.until_closed(self._slots.all())

    def prune(self) -> None:
        """Lets go of what belongs to peers that are gone."""
        live = self._fleet.roster().live_ids
        self._partners.keep_only(live)
        self._slots.keep_only(live)
        self._prune_shared()
        for slot in self._slots.all():
            if slot.peer not in live and any(member.id == slot.peer for member in self._fleet.dead()):
                slot.channel.abort("it is lost")

    async def dial_next(self) -> None:
        runtime, now = self._runtime, self._runtime.now()
        if peer := self._choose(now):
            self._dialling.add(peer.id)
            runtime.spawn(self._dial(peer))
            await self._slots.until_any_closes(_CONNECT_GRACE_SECONDS)
        elif self._slots.all():
            await self._slots.until_any_closes(max(self._rest(now), IDLE_SECONDS / 2))
        else:
            rest = self._rest(now) * runtime.rng.uniform(1, 1.2)
            await runtime.wait_for_change(rest or min(self._partners.soonest(now), IDLE_SECONDS))

    async def answer(self, channel: Channel, offer: Offer) -> None:
        theirs = offer.member
        self._hear(theirs, offer.held)
        self._slots.times(theirs.id).note_round_trip(offer.terms.round_trip)
        now, me, slot = self._runtime.now(), self._our_row(), self._slots.get(theirs.id)
        # When two nodes dial each other, the lower id's call stands.
        free = slot is None or (not slot.agreed and theirs.id < me.id)
        intent = plan(me, theirs).intent
        ready = intent is not Intent.MIX or (
            self._mailbox.present(now) and (me.state is not State.TRAINING or self._pace.may_answer(now))
        )
        if not (free and ready and self._wants(intent, theirs)):
            await channel.send(messages.pack(Answer(me, busy=True)))
            return
        slot, terms = self._prepare(me, theirs, channel, dialling=False)
        sent = channel.bytes_sent
        try:
            with self._slots.occupy(slot):
                slot.agree(intent)
                answer = Answer(me, terms, held=self._held())
                await channel.send(messages.pack(answer))
                await self._carry_out(slot, offer, answer, dialling=False)
        except PeerError as error:
            self._failed(theirs, error, channel.bytes_sent - sent)
            raise
        finally:
            self._ended()

    def _held(self) -> dict[str, Contribution]:
        me = self._fleet.me
        return {} if me.result else self._ancestry.for_handshake(training=me.state is State.TRAINING)

    def _hear(self, theirs: Member, held: Mapping[str, Contribution]) -> None:
        self._fleet.hear(theirs)
        self._budget.hear_work(self._fleet.me, theirs, held)
        if self._fleet.me.state is not State.TRAINING:
            self._runtime.changed()  # the life cycle may be waiting for this row

    def _our_row(self) -> Member:
        if self._fleet.me.fresh:
            self._reconcile()  # or we might take the very model that --fresh is meant to replace
        return self._fleet.refresh()

    def _wants(self, intent: Intent, peer: Member) -> bool:
        unwanted = peer.id in self._fleet.roster().excluded and intent is not Intent.GIVE
        unwanted |= self._suspensions > 0 and intent is Intent.MIX
        unwanted |= intent is Intent.MIX and self._out_of_turn(peer)
        unwanted |= intent is Intent.TAKE and self._transfers.postpones_taking(peer)
        unwanted |= intent is Intent.TAKE and our_side_leads(
            self._fleet.me, peer, self._fleet.roster().mixing
        )
        large = intent is Intent.MIX and self._mixes.takes_room(self._fleet.me, peer)
        admitted = self._slots.admit(
            peer.id, intent, self._mailbox.step_seconds, large=large, moves_us=peer.mixes
        )
        return admitted and not (self.closed or unwanted)

    def _out_of_turn(self, peer: Member) -> bool:
        """The last partner is free just when we are, so pairs would lock in and mix with no other."""
        patience = _TURN_INTERVALS * max(self._pace.interval, self._last_seconds, BUSY_SECONDS)
        if peer.id != self._last_partner or self._runtime.now() > self._mixed_at + patience:
            return False
        others = (each.id for each in self._fleet.roster().neighbours() if each.id != peer.id)
        return any(not (self._partners.failing(each) or self._slots.get(each)) for each in others)

    def _prune_shared(self) -> None:
        roster, in_use = self._fleet.roster(), {slot.peer for slot in self._slots.all()}
        self._mixes.keep_only(roster.live_ids, {member.id for member in roster.neighbours()}, in_use)

    def _rest(self, now: float) -> float:
        """Exchanges are rate-limited only while the node trains."""
        return self._pace.wait(now) if self._fleet.me.state is State.TRAINING else 0.0

    def _choose(self, now: float) -> Member | None:
        me, roster, partners = self._fleet.me, self._fleet.roster(), self._partners

        def least_recent(members: list[Member], intent: Intent) -> Member | None:
            free = (m for m in members if m.id not in self._dialling and not self._slots.get(m.id))
            return partners.least_recent([m for m in roster.callable(free) if self._wants(intent, m)], now)

        peer = least_recent(roster.planned(me, Intent.TAKE), Intent.TAKE)
        if not peer and now - self._gave_at > _GIVE_SECONDS:
            self._gave_at = now
            peer = least_recent(roster.planned(me, Intent.GIVE), Intent.GIVE)
        if peer or me.result or not self._mailbox.present(now):
            return peer
        if me.state is State.FOLLOWING and not me.mixes:
            source = partners.most_recent(roster.callable(roster.mixing))  # the same, to reuse the reference
            return least_recent([source], Intent.MIX) if source else None
        if not me.mixes or self._rest(now):
            return None
        candidates = neighbours = roster.callable(roster.neighbours())
        if all(partners.failing(member.id) for member in neighbours):
            candidates = roster.mixing
        elif not all(self._fleet.has_reached(member.id) for member in neighbours) and not roster.large:
            candidates = [m for m in roster.mixing if m in neighbours or self._fleet.has_reached(m.id)]
        return least_recent(candidates, Intent.MIX)

    def _prepare(
        self, me: Member, peer: Member, channel: Channel, *, dialling: bool
    ) -> tuple[Slot, MixTerms]:
        runtime, slots, intent = self._runtime, self._slots, plan(me, peer).intent
        share = dialler_share(me, peer) if intent is Intent.MIX else 0.5
        only_link = peer.mixes and (not me.mixes or len(self._fleet.roster().mixing) < 2)
        max_share = slots.max_share(peer.id, share, only_link=only_link)
        terms = self._mixes.terms(me, peer, slots.times(peer.id), runtime.now(), dialling=dialling)
        large = self._mixes.takes_room(me, peer)
        slot = Slot(peer.id, channel, runtime.now(), runtime.cpu_seconds(), intent, max_share, large)
        return slot, replace(terms, max_share=max_share)

    async def _dial(self, peer: Member) -> None:
        sent = 0
        try:
            async with self._transport.open(Target.of(peer)) as channel:
                me, before = self._our_row(), channel.bytes_sent
                if not self._slots.get(peer.id) and self._wants(plan(me, peer).intent, peer):
                    slot, terms = self._prepare(me, peer, channel, dialling=True)
                    offer = Offer(me, f"{self._runtime.rng.getrandbits(64):016x}", terms, self._held())
                    try:
                        with self._slots.occupy(slot):
                            await self._offer(slot, offer)
                    finally:
                        sent = channel.bytes_sent - before
        except Exception as error:
            self._failed(peer, error, sent)
            if not isinstance(error, PeerError):
                raise
        finally:
            self._dialling.discard(peer.id)
            self._ended()

    async def _offer(self, slot: Slot, offer: Offer) -> None:
        answer = await request(slot.channel, offer, Answer, self._timeout)
        if answer.member.id != slot.peer:
            raise PeerError("it answered under another id")
        self._slots.times(slot.peer).note_round_trip(self._runtime.now() - slot.since)
        self._hear(answer.member, answer.held)
        intent = plan(offer.member, answer.member).intent
        if answer.busy:
            self._defer(slot.peer, min(max(self._pace.interval / 2, BUSY_SECONDS), 1))
        elif self._slots.get(slot.peer) is not slot:
            raise PeerError("its own call overtook ours")
        elif intent not in (slot.intent, Intent.NOTHING) and not self._wants(intent, answer.member):
            raise PeerError("what it has to offer has changed, and we are busy")
        else:
            slot.agree(intent)
            await self._carry_out(slot, offer, answer, dialling=True)

    async def _carry_out(self, slot: Slot, offer: Offer, answer: Answer, *, dialling: bool) -> None:
        channel, began = slot.channel, self._runtime.now()
        talk = Conversation(self._runtime.log, channel, offer, answer, began - slot.since, dialling=dialling)
        if slot.intent is Intent.MIX:
            sent = channel.bytes_sent
            mixed = await self._mixes.mix(talk)
            self._mixed(slot, talk, mixed, began, channel.bytes_sent - sent)
        elif slot.intent is Intent.TAKE:
            await self._abort_others(slot)
            await self._transfers.take(talk, plan(talk.ours, talk.theirs).reason)
            self._on_model_taken()
        elif slot.intent is Intent.GIVE:
            await self._transfers.give(talk)
        else:
            self._defer(slot.peer, _RETRY_SECONDS)

    async def _abort_others(self, taking: Slot) -> None:
        """Their pulls would be for the old model, and the references' memory is needed for the new one."""
        others = [
            s for s in self._slots.all() if s is not taking and not (s.agreed and s.intent is Intent.GIVE)
        ]
        for slot in others:
            slot.channel.abort("we take another model")
        await self._slots.until_closed(others)
        self._mixes.drop_references()
        if any(slot.large for slot in others):
            gc.collect()  # the traceback of a broken exchange holds its copies of the model

    def _mixed(self, slot: Slot, talk: Conversation, mixed: Mixed, began: float, bytes_sent: int) -> None:
        """Charges a finished mix to the pace."""
        runtime, mailbox, now = self._runtime, self._mailbox, self._runtime.now()
        (loop_before, jobs_before), self._charged = (
            self._charged,
            (runtime.cpu_seconds(), mailbox.cpu_seconds),
        )
        # The trainer adds a pull after the exchange has ended, so its time is counted with the next.
        jobs = mailbox.cpu_seconds - jobs_before if self._mixed_at > -math.inf else 0.0
        loop = runtime.cpu_seconds() - max(slot.cpu_before, loop_before)
        share = self._rule.time_share(talk.ours, self._fleet.roster().mixing)
        rest = training_lost(jobs, loop, runtime.idle_cores()) / share
        discount = _FIRST_CONTACT_DISCOUNT if mixed.dense and mixed.first_contact else 1
        rest, seconds = rest / discount, (now - slot.since) / discount
        self._slots.times(slot.peer).note(max(seconds, rest), now - slot.since, loop, now, dense=mixed.dense)
        if mailbox.max_lead < math.inf and mailbox.step_seconds:  # no rest while the trainer would wait
            rest = min(rest, mailbox.max_lead * mailbox.step_seconds / 2)
        self._pace.spend(rest, began)
        self._mixed_at, self._last_seconds, self.failure = now, now - began, ""
        self._pulled_at = now if slot.max_share else self._pulled_at
        if mixed.dense and self._closing.note_dense(slot.peer):
            self._announce()
        self._last_partner = slot.peer if talk.ours.mixes else ""
        self._partners.succeeded(slot.peer, now)
        if not talk.ours.mixes:
            factor = (
                _NO_REFERENCE_REST if mixed.first_contact and self._last_first_contact == slot.peer else 1
            )
            self._defer(slot.peer, factor * max(FOLLOW_SECONDS, 4 * self._pace.interval))
        elif self._closing.may_rest(slot.peer):
            self._defer(slot.peer, FOLLOW_SECONDS)
        self._prune_shared()
        self._last_first_contact = slot.peer if mixed.first_contact else ""
        runtime.log.debug(
            "exchanged",
            peer=talk.theirs.node,
            seconds=self._last_seconds,
            cpu_seconds=loop + jobs,
            trainer_seconds=jobs,
            bytes_sent=bytes_sent,
            dense=mixed.dense,
            first_contact=mixed.first_contact,
        )

    def _ended(self) -> None:
        if self._fleet.me.state is not State.TRAINING:
            self._runtime.changed()  # the life cycle may be waiting for this, and we may dial again at once

    def _defer(self, peer: str, seconds: float) -> None:
        self._partners.defer(peer, seconds, self._runtime.now())

    def _failed(self, peer: Member, error: Exception, bytes_sent: int) -> None:
        log, news = (
            self._runtime.log,
            not (self._partners.failing(peer.id) or self.closed or self._suspensions),
        )
        self._partners.failed(peer.id, self._runtime.now())
        self.failure = f"with {peer.node}: {error}"
        told = log.info if news and bytes_sent >= _LARGE_TRANSFER_BYTES else log.debug
        told("exchange failed", peer=peer.node, detail=str(error))
