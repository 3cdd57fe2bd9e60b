"""A round's ledger, kept up to date, and what it says about the end of training."""

from __future__ import annotations

import math
from typing import Iterable, Mapping

from msgspec.structs import replace

from gossipfl.protocol import coverage
from gossipfl.protocol.coverage import CountChanged, Coverage
from gossipfl.protocol.orders import Order
from gossipfl.protocol.progress import Ledger, ProgressEstimate
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import MAX_COUNT, WILL_TRAIN, Member, State, Statement
from gossipfl.protocol.roster import Roster
from gossipfl.protocol.work import Contribution, counter_of, missing, raise_counters


class Budget:
    """The only writer of the ledger, which is closed once the round has a result.

    `me` is our row, and only work on its layout and lineage counts.
    """

    def __init__(
        self,
        process: str,
        provenance: Provenance,
        count_changed: CountChanged,
        max_wait: float,
        counted: int = 0,
    ) -> None:
        """`max_wait` bounds how long a spent budget stays open for a peer that has not used its data."""
        self.estimate = ProgressEstimate()
        self.epochs = 0.0  # the largest that a live node asks for
        self.passes = 0.0  # over the fleet's data, in this round
        self.statement: Statement | None = None  # ours, once it is in the ledger
        self._process, self._count_changed, self._max_wait = process, count_changed, max_wait
        self._counted = counted  # the trainer's sample count, as far as it is in the ledger
        self._spent_at: float | None = None
        self._budget = self._samples = 0
        self._order: Order | None = None
        self.ledger, self._lineage = Ledger(), provenance.lineage
        self.adopt(provenance)

    @property
    def our_work(self) -> int:
        return self.ledger.by(self._counter)

    @property
    def fleet_work(self) -> int:
        return self.ledger.total()

    @property
    def parents(self) -> tuple[str, ...]:
        return tuple(self.ledger.parents)

    def missing_from(self, held: Mapping[str, Contribution]) -> dict[str, int]:
        return missing(self.ledger.work, held)

    def copy_of_ledger(self) -> Ledger:
        return self.ledger.copy()

    def skip(self, samples: int) -> None:
        """Up to this running count, the trainer's steps went into a model that is being replaced."""
        self._counted = max(self._counted, samples)

    def count(self, me: Member, samples: int) -> int:
        """Enters what our trainer's running count has gained since the last call, and returns that."""
        new, self._counted = (
            0 if self._closed else max(samples - self._counted, 0),
            max(samples, self._counted),
        )
        if new:
            self._note_work(me, min(self.our_work + new, MAX_COUNT))
        return new

    def hear(self, me: Member, news: Iterable[Member], sender: Member, ledger: Ledger) -> None:
        """`news` are the rows in a message that were newer than ours, and `ledger` is its sender's."""
        for member in news:
            if self._in_round(me, member):
                self._note_work(member, member.trained)
        if self._in_round(me, sender) and not sender.result:
            self.ledger.merge(ledger)

    def hear_work(self, me: Member, sender: Member, work: Mapping[str, Contribution]) -> None:
        """Counts ride on handshakes too, as in a short run gossip alone would report progress too late."""
        if self._in_round(me, sender):
            self._note_work(sender, sender.trained)
            tag = self._lineage.tag
            raise_counters(self.ledger.work, {key: each for key, each in work.items() if key.startswith(tag)})

    def adopt(self, provenance: Provenance) -> None:
        """Our model has been replaced, or its round has ended or begun."""
        if provenance.result or provenance.lineage != self._lineage:
            self.ledger, self.statement, self._spent_at = Ledger(), None, None
        self.ledger.merge(provenance.ledger)
        self._lineage, self._closed = provenance.lineage, provenance.result is not None
        self._counter = counter_of(provenance.lineage, self._process)
        self._covered: Mapping[str, Coverage] = provenance.covered
        self._stated: tuple[object, Statement] | None = None  # with the data that it was worked out for
        self._last_roster: Roster | None = None  # the roster whose data and work are in the ledger

    def update(
        self, me: Member, roster: Roster, now: float, *, round_due: bool, order: Order | None = None
    ) -> bool:
        """Returns whether the estimate was made anew. In a large fleet, that takes a new roster.

        The round that an `order` has opened makes whole passes, whatever the model has seen.
        """
        if roster is not self._last_roster or order != self._order:
            self._order = order
            self._enter(me, roster)
        elif roster.large and not self._closed:
            return False
        if me.state is State.FINISHED or (self._closed and not round_due):
            self.estimate = ProgressEstimate(self.fleet_work - self._counted, self._budget, done_at=0)
        elif self._closed or not self.epochs:
            self.estimate = ProgressEstimate()
        else:
            self.estimate = self._estimate(me, roster.peers, now)
        return True

    def _in_round(self, me: Member, other: Member) -> bool:
        return not self._closed and other.layout == me.layout and other.lineage == self._lineage

    def _note_work(self, member: Member, samples: int) -> None:
        counter = counter_of(self._lineage, member.id)
        if samples > self.ledger.by(counter):
            entry = Contribution(member.node, member.data_id, self._lineage.round, samples)
            raise_counters(self.ledger.work, {counter: entry})

    def _enter(self, me: Member, roster: Roster) -> None:
        ledger, self._last_roster = self.ledger, roster
        running = [each.epochs for each in roster.peers if each.state is not State.FINISHED]
        self.epochs = max([me.epochs, *running])
        if self._closed:
            return
        for member in roster.same_lineage:
            if member.statement and member.statement != ledger.data.get(member.device):
                ledger.note_data(member.device, member.statement)
        if me.state in WILL_TRAIN or self.statement:
            self._state_our_data(me)
        for member, trained in roster.trained:
            if trained > member.trained and self._in_round(me, member):  # from a digest
                self._note_work(member, trained)
        # A peer of another lineage is about to take our model, so its data counts already.
        coming = (m.statement for m in roster.peers if m.state in WILL_TRAIN and m.device not in ledger.data)
        statements = [*ledger.data.values(), *filter(None, coming)]
        self._samples = sum(each.samples for each in coverage.distinct(statements).values())
        self._budget = coverage.round_budget(statements, self.epochs, may_be_empty=self._lineage.merges > 1)
        self.passes = min(self._budget / self._samples, self.epochs) if self._samples else self.epochs
        if self._order:
            self.passes = self._order.epochs or self.epochs
            self._budget = min(math.ceil(self.passes * self._samples), MAX_COUNT)

    def _state_our_data(self, me: Member) -> None:
        """Whatever else the ledger says of our device, from an earlier process say, is superseded."""
        data = (me.device, me.data_id, me.samples)
        if self._stated is None or self._stated[0] != data:
            self._stated = data, coverage.statement_of(me, self._covered, self._count_changed)
        known, ours = self.ledger.data.get(me.device), self._stated[1]
        if known is None or replace(known, stamp=0) != ours:
            stamp = min(known.stamp + 1, MAX_COUNT) if known else 1
            self.ledger.note_data(me.device, replace(ours, stamp=stamp))
        self.statement = self.ledger.data.get(me.device)

    def _estimate(self, me: Member, peers: list[Member], now: float) -> ProgressEstimate:
        total, budget = self.ledger.total(), self._budget
        self._spent_at = None if total < budget else now if self._spent_at is None else self._spent_at
        patient = self._spent_at is None or now - self._spent_at < self._max_wait
        in_use = {m.data_id for m in peers if patient and m.state is State.TRAINING and not m.idle}
        shortfalls = self.ledger.shortfalls({me.data_id, *in_use}, self.passes)
        ours, others = shortfalls.pop(me.data_id, 0), total - self._counted
        if shortfalls or not self._samples:
            return ProgressEstimate(others, budget)
        return ProgressEstimate(others, budget, done_at=self._counted + max(budget - total, ours))
