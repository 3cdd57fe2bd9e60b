"""Whether this node's data or an order calls for a round after the result, and when it may open one."""

from __future__ import annotations

import math
from typing import Callable

from gossipfl.node.model.ancestry import Ancestry
from gossipfl.node.model.archive import Archive
from gossipfl.node.model.rounds import Rounds
from gossipfl.node.reports.results import Results
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol import coverage
from gossipfl.protocol.orders import OrderBook
from gossipfl.protocol.records import WILL_TRAIN, Lineage, Member

_EARLY = 0.5  # of a round


class NextRound:
    """`announced` are the models of the last result that an earlier process reported, if that is known."""

    def __init__(
        self,
        options: NodeOptions,
        ancestry: Ancestry,
        archive: Archive,
        rounds: Rounds,
        results: Results,
        orders: OrderBook,
        announced: tuple[str, str] | None,
        *,
        resumable: bool,
        cooling: Callable[[], bool],
        reread_in: Lineage | None,
    ) -> None:
        self._ancestry, self._archive, self._rounds, self._results = ancestry, archive, rounds, results
        self._announced, self._resumable, self._watch = announced, resumable, options.watch
        self._cooling, self._orders = cooling, orders
        self.rereading, self.reread_in = False, reread_in
        self._interval = options.min_interval if options.watch else 0.0

    def wanted(self, me: Member) -> bool:
        return (
            self._trains_on(me)
            or self._ordered(me)
            or coverage.round_wanted(me, self._ancestry.tried, thorough=self._watch)
        )

    def due_at(self, me: Member) -> float:
        """A trainer that can wait first reports the result, so that a rollback, say, takes effect."""
        if not (me.result and self.wanted(me)):
            return math.inf
        if not self._resumable and (me.state in WILL_TRAIN or self._trains_on(me)):
            return -math.inf
        if me.pause_ordered and me.standby:
            return math.inf
        announced = self._announced or (self._archive.current,) * 2
        if not (self._results.reported or (me.result.votes and me.result.models == announced)):
            return math.inf
        return -math.inf if self._ordered(me) else self._rounds.opened_at + self._interval

    def note_data(self, me: Member, *, changed: bool) -> None:
        """Files that arrive on several devices at once are noticed seconds apart, and should cost one round.

        So a change is taken into a round that has just begun. That is done once, or the round might not end.
        """
        early = me.lineage.round > 1 and me.state in WILL_TRAIN and not me.result and me.progress < _EARLY
        if changed and early and self._resumable and self.reread_in != me.lineage:
            self.rereading, self.reread_in = True, me.lineage

    def _ordered(self, me: Member) -> bool:
        return me.standby and bool(me.samples) and self._orders.asks_for_round_after(me.lineage)

    def _trains_on(self, me: Member) -> bool:
        """A loop with no budget trains whatever the model has seen, also once its board has cooled."""
        return bool(me.samples) and not me.epochs and (me.state in WILL_TRAIN or self._cooling())
