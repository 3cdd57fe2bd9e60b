"""The live model's good snapshot, and replacing the model as a whole."""

from __future__ import annotations

import asyncio
import math
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Callable, Mapping

from msgspec import structs

from gossipfl.node.mailbox import Mailbox, TrainerAwayError
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.model import saving
from gossipfl.node.model.ancestry import Ancestry
from gossipfl.node.model.files import ModelFiles, with_private
from gossipfl.node.model.live import Capture, LiveModel
from gossipfl.node.model.resume import Opening
from gossipfl.node.model.rollback import SnapshotRing
from gossipfl.node.model.saving import Saver
from gossipfl.node.runtime import Runtime
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import Member, State
from gossipfl.store.checkpoints import Checkpoint
from gossipfl.weights import guards
from gossipfl.weights.snapshot import Copier, Snapshot, copied
from gossipfl.weights.tensor_bytes import Array, Tensors

MIN_CAPTURE_SECONDS = 1.0
CAPTURE_SHARE = 0.002  # of one core's time
ISOLATED_SECONDS = 10.0  # without meeting another model
_QUIET_SECONDS = 10.0  # between two warnings of one kind


class ModelState:
    """Owns the good snapshot, to which a diverged model returns, and the file of the result."""

    def __init__(
        self,
        options: NodeOptions,
        runtime: Runtime,
        mailbox: Mailbox,
        fleet: Fleet,
        ancestry: Ancestry,
        live: LiveModel,
        saver: Saver,
        copier: Copier,
        opening: Opening,
    ) -> None:
        self._runtime, self._mailbox, self._fleet, self._ancestry = runtime, mailbox, fleet, ancestry
        self._live, self._saver, self._copier = live, saver, copier
        self._good = opening.checkpoint  # with the provenance that the model had when it was captured
        layout = opening.checkpoint.layout
        self._files = ModelFiles(layout, opening.enrolment.grow)
        self.value_count = layout.size
        self.result_file = opening.result_file
        self.diverged = False  # its weights have run away, and it needs a peer's
        self.rollbacks = 0
        self.revision = 0  # counts replacements of the model; what was read in an earlier one is worthless
        self.in_use = asyncio.Lock()  # a capture overwrites the good snapshot's arrays
        self._untrained_optimizer = opening.untrained_optimizer
        self._loading: Future[int] | None = None  # gives the trainer's count once it has loaded a replacement
        self._ring = SnapshotRing(options.snapshots)
        self._on_disk = options.snapshots_on == "disk"
        self._size = 4 * layout.size  # of a snapshot, in bytes
        self._capture_seconds = MIN_CAPTURE_SECONDS
        self._rolled_back = False  # no good snapshot has been taken of training since the last rollback
        self._met_at = self._recovered_at = self._warned_at = -math.inf

    @property
    def isolated(self) -> bool:
        return self._runtime.now() - self._met_at > ISOLATED_SECONDS

    def provenance(self) -> Provenance:
        """The live model's, up to the trainer's last step."""
        self.count_steps(self._fleet.me)
        return self._ancestry.provenance()

    def count_steps(self, me: Member) -> None:
        """Those that come before the trainer has loaded a replacement are overwritten by it."""
        samples, loading = self._mailbox.samples, self._loading
        if loading is None or not loading.done():
            self._ancestry.count(me, samples, samples if loading else 0)
        else:
            self._loading = None
            self._ancestry.count(me, samples, samples if loading.exception() else loading.result())

    def met(self) -> None:
        self._met_at = self._runtime.now()
        self._fleet.refresh()

    def set_diverged(self, diverged: bool) -> None:
        self.diverged = diverged
        self._changed()

    # The good snapshot

    async def snapshot_and_save(self) -> None:
        await asyncio.sleep(max(self._capture_seconds, self._on_disk * self._size / saving.BYTES_PER_SECOND))
        if self._mailbox.present(self._runtime.now()):
            await self.capture()
        if self._saver.due(self._good, self._size):
            await self.save()

    async def capture(self) -> None:
        """Makes the live model the good snapshot, or rolls it back if it has diverged."""
        async with self.in_use:
            await self._capture()

    async def save(self) -> None:
        async with self.in_use:
            if not self._live.snapshot_inconsistent:
                await self._saver.save(self._good)

    def roll_back(self, error: guards.UnsoundError) -> None:
        self.rollbacks += 1
        if self._rolled_back and (earlier := self._ring.pop()):
            self._good = replace(self._good, snapshot=earlier)
        # After a second rollback our model is old enough to drag peers back, so we ask for theirs instead.
        # So we do if a weight was out of all proportion.
        if (self._rolled_back or isinstance(error, guards.OutlierError)) and self._fleet.roster().mixing:
            self.set_diverged(True)
        self._rolled_back = True
        self._install(with_optimizer=True, diverged=True)
        if self._runtime.now() - self._warned_at >= _QUIET_SECONDS:
            self._warned_at = self._runtime.now()
            self._runtime.log.warning(
                "rolled back",
                count=self.rollbacks,
                detail=f"Training diverged: {error}. This node is back at a good snapshot. "
                "If it happens again, lower the learning rate or check the data.",
            )

    # Whole models

    def postpones_taking(self, theirs: Member) -> bool:
        """A node that keeps diverging takes a model no more often than it saves one: each costs a write."""
        recently = self._runtime.now() - self._recovered_at < saving.save_interval(self._size)
        return self.diverged and self._fleet.me.state is State.TRAINING and theirs.mixes and recently

    async def latest(self) -> Checkpoint:
        """For a caller that holds `in_use`. While the trainer is away, the last good snapshot serves."""
        if self._mailbox.present(self._runtime.now()):
            await self._capture()
        live = self.provenance()
        if live.result:
            return replace(self._good, provenance=live)
        return replace(
            self._good,
            provenance=structs.replace(self._good.provenance, history=live.history, ledger=live.ledger),
        )

    async def with_tensors(self, work: Callable[[Mapping[str, Array]], bytes]) -> bytes:
        """Runs `work` on the good snapshot's, off the event loop."""
        async with self.in_use:
            return await self._runtime.offload(work, self._good.snapshot.tensors)

    async def private_file(self) -> bytes:
        """A model file of the private tensors. Empty if there are none."""
        local = self._good.snapshot.local  # before any wait, in which the model may be replaced
        if not local.tensors:
            return b""
        async with self.in_use:
            return await self._runtime.offload(self._files.dump_private, local)

    async def export(self) -> tuple[Provenance, bytes]:
        """Our model, for a peer."""
        async with self.in_use:
            latest = await self.latest()
            if latest.provenance.result:
                return latest.provenance, self.result_file
            data, _ = await self._runtime.offload(self._files.dump, latest.snapshot.tensors)
            return latest.provenance, data

    def replace(
        self, provenance: Provenance, tensors: Tensors, data: bytes, private: Tensors, *, keep_optimizer: bool
    ) -> None:
        """Puts another model in ours' place. `data` is its file, if it is a result.

        Our private tensors stay, unless there are `private` ones that go with that model.
        """
        if self.diverged:
            self._recovered_at = self._runtime.now()
        optimizer = self._good.snapshot.optimizer if keep_optimizer else self._untrained_optimizer
        local = with_private(self._good.snapshot.local, private)
        self._good = replace(self._good, snapshot=Snapshot(tensors, optimizer, local))
        self._ring.clear()
        self._install(with_optimizer=not keep_optimizer)
        if private:
            self._mailbox.submit(partial(self._live.load_private, self._good.snapshot))
        self._loading = self._mailbox.submit(lambda: self._mailbox.samples)
        self.relabel(provenance, data)

    def relabel(self, provenance: Provenance, data: bytes = b"") -> None:
        """The good snapshot stays, and has a new place in the history: published, say, or a round's start."""
        self.count_steps(self._fleet.me)
        self._ancestry.replace(provenance)
        self._good = replace(self._good, provenance=self._ancestry.provenance())
        self.result_file, self.diverged = data if provenance.result else b"", False
        self.revision += 1
        self._changed()

    def note_history(self) -> None:
        self._good = replace(
            self._good, provenance=structs.replace(self._good.provenance, history=self._ancestry.history)
        )
        self._changed()

    def install_result(self) -> None:
        """Undoes any step or pull that reached the live model after the result did."""
        self._install(with_optimizer=False)

    def result_snapshot(self) -> Snapshot:
        """No capture overwrites it for as long as there is a result."""
        return self._good.snapshot

    async def _capture(self) -> None:
        revision, old, now = self.revision, self._good.snapshot, self._runtime.now
        if self._ancestry.result or self._mailbox.inconsistent:
            return
        target = old if self._rolled_back else self._ring.to_overwrite(old, self._size, now())
        before, mailbox, live, copier = self.provenance(), self._mailbox, self._live, self._copier
        queued_at = mailbox.samples

        def capture() -> tuple[int, Capture | guards.UnsoundError | OSError]:
            return mailbox.samples, live.capture(target, copier)

        try:
            captured_at, outcome = await mailbox.ask(capture)
        except TrainerAwayError:
            return
        if isinstance(outcome, Capture) and self._good.snapshot is old and not self._ancestry.result:
            self._ring.captured(target, old, now())
            self.count_steps(self._fleet.me)
            provenance = self._ancestry.stepped_since(before, captured_at - queued_at)
            self._good = replace(self._good, provenance=provenance, snapshot=outcome.snapshot)
            self._size, self._rolled_back = outcome.size, self._rolled_back and not outcome.stepped
            self._capture_seconds = max(MIN_CAPTURE_SECONDS, outcome.cpu_seconds / CAPTURE_SHARE)
        elif isinstance(outcome, guards.UnsoundError) and revision == self.revision:
            self.roll_back(outcome)
        elif isinstance(outcome, OSError):
            self._copier = copied
            self._saver.warn_of_snapshots(outcome)
            await self._capture()

    def _changed(self) -> None:
        self._fleet.refresh()
        self._runtime.changed()

    def _install(self, *, with_optimizer: bool, diverged: bool = False) -> None:
        self.revision += 1
        load = partial(self._live.load, self._good.snapshot, with_optimizer=with_optimizer, diverged=diverged)
        self._mailbox.submit(load)
