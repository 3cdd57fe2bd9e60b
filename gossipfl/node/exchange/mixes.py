"""Mixing with a peer: our terms, what each pair has in common, and handing the pull to the trainer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Collection, TypeVar

from gossipfl.errors import PeerError
from gossipfl.learning.rule import FinishedMix, Rule
from gossipfl.node.exchange.averaging import Averaged, Averaging
from gossipfl.node.exchange.conversation import Conversation
from gossipfl.node.exchange.peer_filter import PeerFilter
from gossipfl.node.mailbox import Mailbox
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.model.ancestry import Ancestry
from gossipfl.node.model.state import ModelState
from gossipfl.node.reports.distance import DistanceMeter
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol import handshake
from gossipfl.protocol.link_times import LinkTimes
from gossipfl.protocol.messages import MixTerms
from gossipfl.protocol.neighbours import MAX_NEIGHBOURS
from gossipfl.protocol.records import Member, State
from gossipfl.weights.layout import Layout
from gossipfl.weights.low_rank import BITS, Bases, Factoring
from gossipfl.weights.mixing import FIRST_CONTACT_BITS, Terms
from gossipfl.weights.packing import BLOCK, Packing
from gossipfl.weights.tensor_bytes import Array

T = TypeVar("T")

_MAX_BASES = 16


@dataclass(frozen=True)
class Mixed:
    """What kind of exchange has taken place."""

    dense: bool
    first_contact: bool  # the pair had no bases, or no reference
    bits: int


class Mixes:
    """Owns the bases and the references that we share with peers, each named by the exchange that left it."""

    def __init__(
        self,
        options: NodeOptions,
        mailbox: Mailbox,
        fleet: Fleet,
        ancestry: Ancestry,
        model: ModelState,
        rule: Rule,
        averaging: Averaging,
        peer_filter: PeerFilter,
        layout: Layout,
        packing: Packing,
        *,
        has_moments: bool,
    ) -> None:
        self.count = 0
        self._mailbox, self._fleet, self._ancestry, self._model = mailbox, fleet, ancestry, model
        self._rule, self._averaging, self._filter = rule, averaging, peer_filter
        self._layout, self._packing, self._bits, self._small = layout, packing, options.bits, layout.small
        self._shares_moments = has_moments and not options.robust  # a faulty peer's could stop all learning
        self._of_all = self._of_trained = Factoring(layout)
        quantised = sum(part.large for part in packing.parts) * BLOCK
        # The bytes of a dense exchange that has a reference, over those of a low-rank one.
        self._byte_ratio = (
            quantised * options.bits / 8 + 4 * (packing.size - quantised)
        ) / self._of_all.bytes
        self._frozen: frozenset[str] = frozenset()
        self._bases: dict[str, tuple[str, Bases]] = {}  # both: by peer, the latest last
        self._references: dict[str, tuple[str, Array]] = {}
        self._moments_at = 0
        self._described = False
        self._distances = DistanceMeter()
        self.partners = self._distances.partners

    def terms(self, me: Member, peer: Member, times: LinkTimes, now: float, *, dialling: bool) -> MixTerms:
        """`max_share` is left to the caller."""
        mixing = self._fleet.roster().mixing
        every = self._rule.moments_every(me, mixing)
        due = self.count - self._moments_at >= every if dialling else every < math.inf
        # A large model has no room for references while it is trained.
        affordable = dialling and self._small and times.dense_due(now, me.step_seconds, self._byte_ratio)
        training = me.state is State.TRAINING or (
            me.relays and any(m.state is State.TRAINING for m in mixing)
        )
        return MixTerms(
            dense=affordable or not training or self._always_dense,
            factoring=self._of_trained.id,
            bases=self._bases.get(peer.id, ("",))[0],
            reference=self._references.get(peer.id, ("",))[0],
            moments=self._shares_moments and due and peer.state is State.TRAINING,
            round_trip=times.round_trip if times.round_trip < math.inf else 0,
        )

    def takes_room(self, me: Member, peer: Member) -> bool:
        """Whether a mix would be dense with a large model, and so need two copies of it."""
        training = all(each.state is State.TRAINING or each.relays for each in (me, peer))
        return not self._small and (self._always_dense or not training)

    def keep_only(self, live: Collection[str], neighbours: Collection[str], in_use: Collection[str]) -> None:
        """A reference is a copy of the model. A large model keeps only the last, unless it is all dense."""
        places = MAX_NEIGHBOURS + 1 if self._small else MAX_NEIGHBOURS - 1 if self._always_dense else 1
        latest = [peer for peer in self._references if peer in live]
        latest.sort(key=lambda peer: (peer in in_use, places > 1 and peer in neighbours))
        for held, kept in (
            (self._references, latest[-places:]),
            (self._bases, list(self._bases)[-_MAX_BASES:]),
        ):
            for peer in held.keys() - {*in_use, *(peer for peer in kept if peer in live)}:
                del held[peer]

    @property
    def _always_dense(self) -> bool:
        return self._byte_ratio <= 1 or not self._of_trained.matrices

    def drop_references(self) -> None:
        self._references = {}

    async def mix(self, talk: Conversation) -> Mixed:
        """Nothing is applied unless everything arrives."""
        offer, answer, peer = talk.offer.terms, talk.answer.terms, talk.theirs.id
        lineage, dialler_share = (
            self._ancestry.lineage,
            handshake.dialler_share(talk.offer.member, talk.answer.member),
        )
        revision = self._model.revision
        damping = handshake.damping(dialler_share, offer.max_share, answer.max_share)
        share = damping * (dialler_share if talk.dialling else 1 - dialler_share)
        factoring = self._of_trained if offer.factoring == answer.factoring else self._of_all
        if offer.factoring == answer.factoring != factoring.id:
            raise PeerError("our trained tensors changed during the handshake")
        outcome: Averaged[Any]
        if offer.dense or answer.dense:
            reference = _take_common(self._references, peer, offer.reference, answer.reference)
            if reference is None and not (self._small or self._always_dense):
                self.drop_references()
            mixed = Mixed(
                True,
                reference is None,
                self._bits if reference is not None else max(self._bits, FIRST_CONTACT_BITS),
            )
            self._describe(talk, mixed)
            terms = Terms(mixed.bits, talk.dialling, dialler_share, damping)
            outcome = await self._averaging.dense(talk, factoring, reference, terms, share)
            self._references[peer] = (talk.offer.exchange, outcome.shared)
        else:
            bases = _take_common(self._bases, peer, offer.bases, answer.bases)
            bases = bases if bases and bases.left.keys() == factoring.matrices.keys() else None
            mixed = Mixed(False, bases is None, BITS)
            self._describe(talk, mixed)
            outcome = await self._averaging.low_rank(talk, factoring, bases or factoring.first_bases, share)
            self._bases[peer] = (talk.offer.exchange, outcome.shared)
        if (self._ancestry.lineage, self._model.revision) != (lineage, revision) or self._ancestry.result:
            raise PeerError("our model was replaced meanwhile")
        self._hand_over(talk, outcome, mixed)
        return mixed

    def _describe(self, talk: Conversation, mixed: Mixed) -> None:
        """The shapes never change, and would fill the log if they came with every exchange."""
        talk.describe(
            self._packing,
            mixed.bits,
            dense=mixed.dense,
            with_shapes=mixed.first_contact or not self._described,
        )
        self._described = talk.debugging

    def _hand_over(self, talk: Conversation, outcome: Averaged[Any], mixed: Mixed) -> None:
        mailbox, rule, theirs, gap = self._mailbox, self._rule, talk.theirs, outcome.gap
        me, share = self._fleet.refresh(), outcome.pull.share
        self._distances.note(theirs.id, gap)
        pull = self._filter.clipped(
            outcome.pull, gap, theirs, dense=mixed.dense, first_contact=mixed.first_contact
        )
        if gap:
            rule.note_gap(theirs.id, gap, mailbox.steps)
            plan = rule.plan(me, self._fleet.roster().mixing, mailbox.step_gain)
            mid_training = State.TRAINING in (talk.ours.state, theirs.state)
            mix = FinishedMix(pull, plan, outcome.moments, me.progress, theirs.holding, mid_training)

            def apply() -> None:
                rule.apply(mix, mailbox.steps)
                mailbox.note_pull()

            mailbox.submit(talk.applying(apply, 4 * self._packing.size))
        self.count += 1
        self._moments_at = self.count if outcome.moments else self._moments_at
        if outcome.frozen != self._frozen:
            self._frozen, self._of_trained = outcome.frozen, Factoring(self._layout, outcome.frozen)
        self._ancestry.mixed(theirs, talk.their_side.held, share)
        self._model.met()
        talk.end()


def _take_common(held: dict[str, tuple[str, T]], peer: str, diallers: str, answerers: str) -> T | None:
    """It is taken out, as after a broken exchange the two sides may not hold the same."""
    name, shared = held.pop(peer, ("", None))
    if not diallers or diallers != answerers:
        return None
    if name != diallers:
        raise PeerError("we let go of what we had in common during the handshake")
    return shared
