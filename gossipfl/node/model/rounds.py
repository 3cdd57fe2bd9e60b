"""The steps that move a model along its history: opening a round, publishing, the verdict and a rollback."""

from __future__ import annotations

import math
from typing import Awaitable, Callable

from msgspec.structs import replace

from gossipfl.errors import UsageError
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.model.ancestry import Ancestry
from gossipfl.node.model.archive import Archive
from gossipfl.node.model.files import ModelFiles
from gossipfl.node.model.resume import FirstModel
from gossipfl.node.model.state import ModelState
from gossipfl.node.runtime import Runtime
from gossipfl.protocol import provenance
from gossipfl.protocol.budget import Budget
from gossipfl.protocol.orders import Order
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import History, Lineage, State
from gossipfl.protocol.versions import Version

KeepOurs = Callable[[str], Awaitable[int]]  # files our unpublished model as a version, given the reason


class Rounds:
    """Carries out the pure steps of `protocol/provenance.py` on the live model."""

    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        budget: Budget,
        ancestry: Ancestry,
        model: ModelState,
        archive: Archive,
        files: ModelFiles,
        opened_at: float = -math.inf,
    ) -> None:
        self.opened_at = opened_at  # when this node last opened or joined a round after a result
        self._runtime, self._fleet, self._budget, self._ancestry = runtime, fleet, budget, ancestry
        self._model, self._archive, self._files = model, archive, files

    def reconcile(self) -> None:
        """Draws what follows from the peers' rows, before anything else is decided from them."""
        me, ancestry = self._fleet.refresh(), self._ancestry
        if me.fresh and ancestry.replace_histories_of(self._fleet.roster().live):
            self._model.note_history()
        if self._model.diverged and not self._fleet.roster().mixing:
            self._model.set_diverged(False)
        # A peer has opened the next round from the version that we hold, so there is nothing to fetch.
        if (
            me.result
            and me.result.votes
            and me.state is State.WAITING
            and me.result.sha256 == self._archive.current
        ):
            following = provenance.next_lineage(me.lineage, me.result)
            if any(each.lineage == following and not each.round_work for each in self._fleet.roster().peers):
                self.open()

    def open(self) -> None:
        self.opened_at = self._fleet.running_time()
        self._model.relabel(provenance.open_round(self._model.provenance()))
        self._runtime.log.info("run reopened", round=self._fleet.me.lineage.round)

    async def publish(self) -> None:
        """Makes our model the round's version, unless another model has replaced it meanwhile."""
        model, budget = self._model, self._budget
        async with model.in_use:
            latest = await model.latest()
            revision = model.revision
            data, sha256 = await self._runtime.offload(self._files.dump, latest.snapshot.tensors)
            if revision == model.revision and not self._ancestry.result:
                known = self._archive.get(sha256)  # a round may leave the model as it was
                number = known.number if known else self._archive.next_number()
                version = provenance.as_version(
                    latest.provenance, number, sha256, budget.epochs, budget.passes
                )
                model.relabel(
                    provenance.publish(latest.provenance, version, budget.epochs, budget.passes), data
                )

    async def conclude(self, scored: Version, current: str, number: int = 0) -> None:
        """Accepts a verdict on our result, and returns to the parent if it holds the version back.

        A peer's verdict comes with its `number` for the current version.
        """
        model, before = self._model, (self._ancestry.lineage, self._ancestry.result)
        held = self._ancestry.versions[-1]
        if current == held.sha256:
            held = replace(held, number=number or held.number)
            model.relabel(provenance.conclude(model.provenance(), scored, held), model.result_file)
            return
        parent, data = self._archive.get(current), await self._archive.read(current)
        if parent and data:
            tensors = await self._runtime.offload(self._files.parse, data)
            private = await self._archive.private_tensors(current)
            if before == (self._ancestry.lineage, self._ancestry.result):
                concluded = provenance.conclude(model.provenance(), scored, parent)
                model.replace(concluded, tensors, data, private, keep_optimizer=False)

    async def roll_back_to(self, sha256: str, keep_ours: KeepOurs) -> None:
        """Begins a history that replaces ours on every device. Raises UsageError if that cannot be done."""
        target, data = self._archive.get(sha256), await self._archive.read(sha256)
        if not (target and data):
            raise UsageError("it does not keep that version")
        try:
            tensors = await self._runtime.offload(self._files.parse, data)
        except ValueError as error:
            raise UsageError(f"version {target.number} cannot take the model's place, as {error}") from None
        private = await self._archive.private_tensors(sha256)
        safe = await keep_ours("the fleet was rolled back")
        random_hex, model = f"{self._runtime.rng.getrandbits(48):012x}", self._model
        last = model.provenance()
        rolled_back = provenance.roll_back(last, target, self._budget.epochs, random_hex)
        model.replace(rolled_back, tensors, data, private, keep_optimizer=False)
        self._runtime.log.warning(
            "version restored",
            samples_left_out=max(last.work - safe, 0),
            detail=f"Version {target.number} is the current one again.",
        )

    async def start_anew(self, order: Order, first: FirstModel, keep_ours: KeepOurs) -> None:
        """For `train --fresh`. The versions so far stay, and the current one serves until the next."""
        tensors = await self._runtime.offload(lambda: dict(first.tensors))
        await keep_ours("the fleet was started anew")
        ours = self._ancestry.history
        if set(order.histories).isdisjoint(ours.ids):  # a peer was quicker, and we have its model
            return
        lineage = Lineage(first.lineage.start + order.tag, first.lineage.supplied)
        depth = max(History(each).depth for each in order.histories)
        history = History(f"{depth:04x}").successor(order.tag)
        history = History(history.id).replacing(*order.histories, *ours.replaces)
        self._model.replace(Provenance(lineage, history), tensors, b"", {}, keep_optimizer=False)
        self._runtime.log.info("started anew", order=order.number)
