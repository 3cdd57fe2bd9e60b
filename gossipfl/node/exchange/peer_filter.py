"""Keeping a faulty peer's weights out of our model."""

from __future__ import annotations

from gossipfl.errors import PeerError
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.runtime import Runtime
from gossipfl.protocol.records import MAX_ASIDE, Member, State
from gossipfl.protocol.suspicion import Suspicion, speed_lead
from gossipfl.weights.directions import PullDirections
from gossipfl.weights.pull import Gap, Pull


class PeerFilter:
    """Clips outlying pulls under --robust, and owns the list of peers that we have set aside."""

    def __init__(self, runtime: Runtime, fleet: Fleet, *, robust: bool) -> None:
        self.set_aside: tuple[str, ...] = ()
        self._runtime, self._fleet, self._robust = runtime, fleet, robust
        self._suspicion = Suspicion()
        self._low_rank_suspicion = Suspicion()  # a part of one gap is no measure for all of another
        self._directions = PullDirections()

    def prune(self) -> None:
        me, roster = self._fleet.me, self._fleet.roster()
        self._suspicion.keep_refusals(roster.live_ids - roster.excluded)
        if self._robust:
            self._keep_gaps(frozenset(member.id for member in roster.mixing if me.mixes))
        if me.id in roster.excluded:
            self._runtime.warn_once(
                "set aside",
                "Several peers found this node's weights faulty and no longer mix with it. "
                "Check its data, labels and learning rate, and then restart it.",
            )

    def model_replaced(self) -> None:
        self._keep_gaps(frozenset())

    def clipped(
        self, pull: Pull, gap: Gap | None, theirs: Member, *, dense: bool, first_contact: bool
    ) -> Pull:
        """The pull, clipped in place if --robust finds it too large. Its buffers are then left out."""
        self._suspicion.accepted(theirs.id)
        me = self._fleet.me
        if not (self._robust and gap and me.mixes):
            return pull
        training = all(each.state is State.TRAINING and each.speed for each in (me, theirs))
        verdict = (self._suspicion if dense else self._low_rank_suspicion).judge(
            theirs.id,
            gap.seen,
            pull.share,
            gap.our_norm,
            excused=first_contact or not training,
            steady=self._directions.steady(theirs.id, gap.direction),
            lead=speed_lead(me, theirs),
            same_data=me.data_id == theirs.data_id,
        )
        if verdict.set_aside:
            self._exclude(theirs, "Its weights stay much further from ours than the other nodes' do.")
        if verdict.factor == 1:
            return pull
        self._runtime.log.debug("pull clipped", peer=theirs.node, gap=gap.seen, factor=verdict.factor)
        return pull.clipped(verdict.factor)

    def refuse(self, theirs: Member, event: str, error: ValueError) -> PeerError:
        self._runtime.warn_once(event, f"What {theirs.node} sent is not used: {error}.")
        if self._suspicion.refused(theirs.id):
            self._exclude(theirs, "It keeps sending weights that cannot be used.")
        return PeerError(str(error))

    def _keep_gaps(self, peers: frozenset[str]) -> None:
        self._suspicion.keep_gaps(peers)
        self._low_rank_suspicion.keep_gaps(peers)
        self._directions.keep_only(peers)

    def _exclude(self, theirs: Member, reason: str) -> None:
        self.set_aside = (*self.set_aside, theirs.id)[-MAX_ASIDE:]
        self._fleet.refresh()
        self._runtime.log.warning(
            "peer set aside", peer=theirs.node, detail=f"{reason} It is not mixed with until it is restarted."
        )
