"""The stages at which a trainer waits for the fleet: before its first step, and after its last."""

from __future__ import annotations

import asyncio
import math
from typing import Callable, Sequence

from gossipfl.errors import GossipError
from gossipfl.node.core import Core
from gossipfl.node.introductions import Decide
from gossipfl.protocol import finish
from gossipfl.protocol.handshake import Action
from gossipfl.protocol.members import DEAD_SECONDS
from gossipfl.protocol.messages import Brief
from gossipfl.protocol.records import Member, State
from gossipfl.weights.layout import listing

_LOOK_SECONDS = 1.0  # for mDNS to reveal a running fleet
_GATHER_SECONDS = 3.0  # for devices started together to appear, before the class list is fixed
_PEER_START_SECONDS = 30.0  # for a peer that is still reading its data, so that the two begin together
_REMIND_SECONDS = 60.0


class Stages:
    def __init__(self, core: Core) -> None:
        self.waiting_for = ""  # for display
        self._core = core
        self._context = core.context
        self._fleet = core.context.fleet
        self._told_at = -math.inf
        self._agreement_seconds = 2 * self._context.options.timeout + 2 * DEAD_SECONDS

    async def settle(self, decide: Decide) -> Brief:
        def may_decide() -> bool:
            present = len(self._live()) + 1
            return self._quorum(present) and (
                self._context.options.wait_for > 1 or self._looked(_GATHER_SECONDS)
            )

        try:
            return await self._core.introductions.settle(decide, may_decide)
        finally:
            self.waiting_for = ""

    async def begin(self) -> None:
        """Returns when training may start: enough nodes are there, and we hold the model that they share."""
        core, context, fleet = self._core, self._context, self._fleet
        options = context.options
        await context.until(lambda: self._looked(_LOOK_SECONDS) or self._peers())
        await context.until(lambda: self._finished() or self._quorum(self._present()))
        self.waiting_for = ""
        await context.until(lambda: not self._peers_starting(), _PEER_START_SECONDS)
        await self._until_transferred(self._holding_one_model, options.timeout)
        await context.until(lambda: not core.introductions.unexplained(), options.timeout)
        if fleet.me.fresh:
            await core.keeper.capture()
            await core.keeper.save()
        if not fleet.me.samples:
            context.log.warning(
                "no samples", detail="This node has nothing to train on. It follows the others."
            )
        core.enter(State.TRAINING if fleet.me.samples else State.FOLLOWING)

    async def await_others(self, *, may_resume: bool) -> bool:
        """Follows the fleet until no one trains and one result is agreed, or the wait is too long.

        Returns False, back in training, if `may_resume` and new data has enlarged the budget meanwhile.
        """
        core, context, fleet = self._core, self._context, self._fleet
        options = context.options
        if fleet.me.state is State.TRAINING:
            core.keep_row_true()
            core.enter(State.FINISHING)
        ended = context.now()

        def more_to_do() -> bool:
            return may_resume and bool(fleet.me.samples) and not fleet.outlook.done(context.trainer.samples)

        def nobody_trains() -> bool:
            awaited = finish.awaited(fleet.me, self._live())
            if awaited:
                self._say("waiting for peers to finish", _names(awaited), after=ended + 2)
            return not awaited and bool(fleet.me.samples or fleet.me.work or fleet.ledger.total())

        while not fleet.me.result:
            left = ended + options.finish_timeout - context.now()
            in_time = await context.until(lambda: fleet.me.result or more_to_do() or nobody_trains(), left)
            self.waiting_for = ""
            if more_to_do():
                core.enter(State.TRAINING)
                return False
            if not in_time:
                await self._give_up()
            elif not fleet.me.result:
                await self._agree()
        return True

    async def hand_over(self) -> None:
        """Stays until the live nodes hold the result too, within a bound."""
        core, fleet = self._core, self._fleet
        if fleet.me.state is not State.LEFT:
            core.enter(State.FINISHED)
            await self._until_transferred(
                lambda: not finish.lacking_result(fleet.me, self._live()), self._agreement_seconds
            )
        core.keeper.install_final()

    async def _agree(self) -> None:
        """Mixes a few more times, and publishes if that falls to us. Returns early if a node trains again."""
        core, context, fleet = self._core, self._context, self._fleet
        began, exchanges = context.now(), core.transfers.exchanges

        def interrupted() -> bool:
            return bool(fleet.me.result or finish.awaited(fleet.me, self._live()))

        def our_turn() -> bool:
            now = context.now()
            if fleet.planned(Action.TAKE, now) or finish.publisher(fleet.me, self._peers()).id != fleet.me.id:
                return False
            wanted = finish.closing_exchanges(len(fleet.neighbours(now)) if fleet.me.mixes else 0)
            return core.transfers.exchanges - exchanges >= wanted or now - began > context.options.timeout

        # If the publisher is live but cannot be reached, we publish too, and the greater record wins.
        await self._until_transferred(lambda: interrupted() or our_turn(), self._agreement_seconds)
        if not interrupted():
            core.transfers.references.clear()  # makes room for the file
            await core.keeper.publish()

    async def _give_up(self) -> None:
        core, fleet = self._core, self._fleet
        if not (fleet.me.samples or fleet.me.work):
            raise GossipError(
                "This node has no samples, and no node that trains appeared within --finish-timeout."
            )
        awaited = _names(finish.awaited(fleet.me, self._live()))
        self._context.log.warning(
            "finish timed out",
            detail=f"Still training: {awaited}. This node leaves with the model as it is now. "
            "Start it again to get the final one, or raise --finish-timeout.",
        )
        await core.leave()
        core.keeper.stop_saving()  # the checkpoint must stay that of an unfinished run
        await core.keeper.publish()

    async def _until_transferred(self, condition: Callable[[], bool], seconds: float) -> None:
        """Like `until`, but time spent moving a model does not count: a large one may take minutes."""
        exchanges = self._core.exchanges
        while not condition() and seconds > 0:
            await asyncio.sleep(0.02)
            seconds -= 0 if exchanges.moving_whole_model else 0.02

    def _holding_one_model(self) -> bool:
        fleet, now = self._fleet, self._context.now()
        self._core.keep_row_true()
        if fleet.planned(Action.TAKE, now):
            return False
        # Under --wait-for, the node whose weights are chosen does not set off ahead of those that take them.
        takers = [member for member in fleet.planned(Action.GIVE, now) if member.state is State.WAITING]
        return self._context.options.wait_for == 1 or not takers

    def _peers_starting(self) -> bool:
        live = self._live()
        return any(m.state is State.STARTING for m in live) and not any(
            m.state is State.TRAINING for m in live
        )

    def _looked(self, seconds: float) -> bool:
        context = self._context
        listened = context.options.no_mdns or context.now() - context.started >= seconds
        return listened and (
            self._core.membership.introduced or context.now() - context.started >= seconds + 4
        )

    def _finished(self) -> bool:
        return bool(self._context.refresh().result) and self._fleet.outlook.done(
            self._context.trainer.samples
        )

    def _present(self) -> int:
        return 1 + len(self._peers())

    def _quorum(self, present: int) -> bool:
        wanted = self._context.options.wait_for
        if present < wanted:
            self._say(
                "waiting for nodes",
                f"{wanted - present} more of {wanted} nodes",
                after=self._context.started + 1,
            )
        return present >= wanted

    def _say(self, event: str, what: str, *, after: float) -> None:
        now = self._context.now()
        if now >= after and (what != self.waiting_for or now - self._told_at > _REMIND_SECONDS):
            self.waiting_for, self._told_at = what, now
            self._context.log.info(event, detail=what)

    def _live(self) -> list[Member]:
        return self._fleet.table.live(self._context.now())

    def _peers(self) -> list[Member]:
        return self._fleet.peers(self._context.now())


def _names(members: Sequence[Member]) -> str:
    return listing(sorted(member.node for member in members), quoted=False)
