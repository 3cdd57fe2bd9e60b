"""Taking a peer's whole model, without losing what ours has learnt."""

from __future__ import annotations

from msgspec.structs import replace

from gossipfl.errors import PeerError
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.model.ancestry import Ancestry
from gossipfl.node.model.archive import Archive
from gossipfl.node.model.files import ModelFiles
from gossipfl.node.model.state import ModelState
from gossipfl.node.runtime import Runtime
from gossipfl.protocol import provenance
from gossipfl.protocol.budget import Budget
from gossipfl.protocol.meeting import Fate, Meeting, meet
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import WILL_TRAIN, Lineage, Member
from gossipfl.store.checkpoints import Checkpoint
from gossipfl.weights.layout import listing


class Adoption:
    """Carries out what `protocol/meeting.py` decides, and tells the user."""

    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        budget: Budget,
        ancestry: Ancestry,
        model: ModelState,
        archive: Archive,
        files: ModelFiles,
    ) -> None:
        self._runtime, self._fleet, self._budget, self._ancestry = runtime, fleet, budget, ancestry
        self._model, self._archive, self._files = model, archive, files
        self._left_out: tuple[Lineage | None, dict[str, int]] = (None, {})

    def left_out(self) -> dict[str, int]:
        """By node, work that came too late for the result, and that we have had to keep as a version."""
        lineage, work = self._left_out
        return work if lineage == self._ancestry.lineage else {}

    async def take(
        self, theirs: Provenance, data: bytes, giver: Member, reason: str, planned: Member
    ) -> None:
        """`planned` is our row in the handshake. Raises ValueError if their model is unusable."""
        model, offload = self._model, self._runtime.offload
        async with model.in_use:
            latest = await model.latest()
            ours, snapshot = latest.provenance, latest.snapshot
            comparable = snapshot.tensors if 2 * ours.work >= theirs.work > 0 else None
            tensors = await offload(
                self._files.parse, data, theirs.result.sha256 if theirs.result else "", comparable
            )
            self._check_still_wanted(theirs, planned)
            sound = not (model.diverged or planned.id in self._fleet.roster().excluded)
            meeting = meet(ours, theirs, may_merge=sound)
            kept = await self._file_ours(latest, meeting, theirs, giver, reason)
            if meeting.share:
                tensors = await offload(self._files.average, tensors, snapshot.tensors, meeting.share)
            for version in theirs.versions:
                await self._archive.add(version, data if version is theirs.held else b"")
            same_lineage = meeting.provenance.lineage == ours.lineage
            # The fleet may have gone back to a version that we know, and our private tensors then follow.
            went_back = len(theirs.versions) > 1 or not (same_lineage or meeting.share)
            origin = theirs.held.sha256 if theirs.result else next(iter(theirs.ledger.parents), "")
            private = await self._archive.private_tensors(origin) if went_back else {}
            self._check_still_wanted(theirs, planned)
            last_steps = model.provenance().work - ours.work
            model.replace(
                meeting.provenance, tensors, data, private, keep_optimizer=same_lineage and not model.diverged
            )
        if meeting.fate is Fate.KEPT and theirs.result and not theirs.history.overrules(ours.history):
            self._left_out = (theirs.lineage, meeting.lacking)
        self._report(
            meeting, giver, reason, kept, last_steps, routine=same_lineage and planned.state not in WILL_TRAIN
        )
        rival = ours.result.sha256 if ours.result and not ours.result.votes and same_lineage else ""
        needed = (self._archive.current, *(each.sha256 for each in theirs.versions))
        if rival and rival not in needed and meeting.fate is Fate.SUPERSEDED:  # two nodes published at once
            await self._archive.remove(rival)
        await self._archive.prune()

    async def keep_unpublished(self, reason: str) -> int:
        """Returns the work that is safe now."""
        async with self._model.in_use:
            latest = await self._model.latest()
            if latest.provenance.result:  # it may have been published only just now
                await self._archive.add(latest.provenance.held, self._model.result_file)
            elif latest.provenance.recent:
                kept = await self._keep(latest, reason, 0)
                detail = f"This node's model gives way, as {reason}. {kept}"
                self._runtime.log.warning("model kept", detail=detail)
            return latest.provenance.work

    async def _file_ours(
        self, latest: Checkpoint, meeting: Meeting, theirs: Provenance, giver: Member, reason: str
    ) -> str:
        """A version of ours that their history lacks gets a number that theirs has not used."""
        ours = latest.provenance
        if meeting.fate is Fate.SUPERSEDED or not ours.result:
            return await self._keep(latest, reason, giver.last_version) if meeting.fate is Fate.KEPT else ""
        if ours.held.sha256 in (each.sha256 for each in theirs.versions):
            return ""
        version = self._archive.get(ours.held.sha256) or ours.held
        if version.number <= giver.last_version and not version.kept:
            version = replace(version, number=self._archive.next_number(giver.last_version))
        kept = reason if meeting.fate is Fate.KEPT else ""
        return await self._archive.add(replace(version, kept=kept), self._model.result_file)

    async def _keep(self, latest: Checkpoint, reason: str, last_number: int) -> str:
        data, sha256 = await self._runtime.offload(self._files.dump, latest.snapshot.tensors)
        number, budget = self._archive.next_number(last_number), self._budget
        version = provenance.as_version(latest.provenance, number, sha256, budget.epochs, budget.passes)
        known = self._archive.get(sha256)
        where = await self._archive.add(known or replace(version, missing={}, left_out={}, kept=reason), data)
        if latest.snapshot.local.tensors and not known:
            private = await self._runtime.offload(self._files.dump_private, latest.snapshot.local)
            await self._archive.add_private(sha256, private)
        return where

    def _check_still_wanted(self, theirs: Provenance, planned: Member) -> None:
        """We may have moved on while the model was on its way."""
        me = self._fleet.refresh()
        moved = (me.lineage, me.result) != (planned.lineage, planned.result)
        finished = me.state not in WILL_TRAIN and me.result and not theirs.result
        if moved or finished or me.history.overrules(theirs.history):
            raise PeerError("ours has overtaken the model that it sent")

    def _report(
        self, meeting: Meeting, giver: Member, reason: str, kept: str, last_steps: int, *, routine: bool
    ) -> None:
        log, lacking = self._runtime.log, sum(meeting.lacking.values())
        fields = {
            "peer": giver.node,
            "samples_left_out": max(last_steps, 0) + (0 if meeting.share else lacking),
        }
        if meeting.share:
            detail = f"The two sides had trained apart. This node's side counts for {meeting.share:.0%}."
            log.info("models merged", **fields, detail=detail)
        elif meeting.fate is Fate.KEPT:
            whose = listing(sorted(meeting.lacking), quoted=False) or "this node"
            detail = (
                f"Taken whole, as {reason}. This node's own model has work of {whose} that it lacks. {kept}"
            )
            log.warning("model taken", **fields, detail=detail)
        else:
            (log.debug if routine and not lacking else log.info)("model taken", **fields, detail=reason)
