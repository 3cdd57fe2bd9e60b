"""Putting a result in the state folder, and telling the user of it."""

from __future__ import annotations

import asyncio
from typing import Callable

from gossipfl.errors import GossipError
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.model.adoption import Adoption
from gossipfl.node.model.ancestry import Ancestry
from gossipfl.node.model.archive import Archive
from gossipfl.node.model.saving import Saver
from gossipfl.node.model.state import ModelState
from gossipfl.node.reports.metrics import MetricsRecorder
from gossipfl.node.reports.outcome import Outcome
from gossipfl.node.runtime import Runtime
from gossipfl.protocol import finish, work
from gossipfl.protocol.records import State
from gossipfl.store.checkpoints import Totals
from gossipfl.store.model_file import classes_in
from gossipfl.weights.layout import listing


class Results:
    """Owns which result has been reported."""

    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        ancestry: Ancestry,
        model: ModelState,
        adoption: Adoption,
        archive: Archive,
        saver: Saver,
        metrics: MetricsRecorder,
        totals: Callable[[], Totals],
        last_reported: object = None,
    ) -> None:
        self.last_reported = last_reported
        self.failure: GossipError | None = None  # held back, so that peers get a result that we cannot write
        self._runtime, self._fleet, self._ancestry, self._model = runtime, fleet, ancestry, model
        self._adoption, self._archive, self._saver, self._metrics = adoption, archive, saver, metrics
        self._totals = totals
        self._storing = asyncio.Lock()

    @property
    def reported(self) -> bool:
        return self.last_reported == self._subject()

    async def store(self, *, promote: bool = True) -> None:
        """A version replaces model.safetensors only once it cannot be held back."""
        async with self._storing:
            result, versions, data = self._ancestry.result, self._ancestry.versions, self._model.result_file
            if result is None:
                return
            private = await self._model.private_file()
            self._saver.check_folder()
            await self._model.save()  # first, or a power cut would leave a version that no round has made
            for version in versions:
                await self._archive.add(version, data if version.sha256 == result.sha256 else b"")
            private = await self._archive.add_private(result.sha256, private)
            self.failure = None
            if promote and (result.votes or not versions[0].parents):
                try:
                    await self._write_model(data, private)
                    self._archive.made_current(result.sha256)
                except GossipError as error:
                    self.failure = error
            await self._archive.prune()

    async def report(self, metrics: dict[str, float], *, trained: bool) -> Outcome | None:
        """Writes result.json. Returns None if that is done already, or if the result has changed."""
        subject, me = self._subject(), self._fleet.refresh()
        if self.reported or not me.result or me.result.sha256 != self._archive.current:
            return None
        published, everyone = self._ancestry.versions[0], self._fleet.everyone()
        faulty = {member.node for member in everyone if member.id in self._fleet.roster().excluded}
        missing = work.greater(published.missing, self._adoption.left_out())
        outcome = Outcome(
            current=self._ancestry.versions[-1],
            published=published,
            left_early=me.state is not State.FINISHED,
            missing=missing,
            final=me.state is State.FINISHED and missing.keys() <= faulty,
            metrics=metrics,
            totals=self._totals(),
            agreed_with=tuple(sorted(member.node for member in finish.agreeing(me, everyone))),
            rollbacks=self._model.rollbacks,
            classes=classes_in(self._model.result_file),
        )
        fields, last = outcome.as_json(), self._saver.last_report()
        if not trained and all(last.get(key) == fields[key] for key in ("model_sha256", "held_back")):
            # The report of the run that made it stands, but the fleet may have renumbered the version.
            fields = {**fields, **last, "version": outcome.current.number}
        else:
            self._metrics.record(metrics)
        if fields != last:
            await self._saver.write_report(fields)
        await self._metrics.draw_curves()
        if subject != self._subject():
            return None
        self.last_reported = subject
        self._log(outcome, stalled=sorted(member.node for member in self._fleet.live() if member.stalled))
        return outcome

    async def _write_model(self, data: bytes, private: bytes) -> None:
        try:
            await self._saver.write_model(data, private)
        except GossipError:
            if not await self._archive.make_room(len(data)):
                raise
            await self._saver.write_model(data, private)

    def _subject(self) -> object:
        return self._ancestry.lineage, self._ancestry.result

    def _log(self, outcome: Outcome, stalled: list[str]) -> None:
        log, published = self._runtime.log, outcome.published
        if stalled:
            detail = (
                f"The fleet did not wait for {listing(stalled, quoted=False)}, whose trainer takes no steps."
            )
            log.warning("peer stalled", peer=stalled[0], detail=detail)
        if outcome.missing:
            places = [f"{count:,} samples of {node}" for node, count in outcome.missing.items()]
            detail = f"Version {published.number} lacks {listing(places, quoted=False)}."
            log.warning("work missing", nodes=sorted(outcome.missing)[:16], detail=detail)
        if published.sha256 != outcome.model_sha256:
            detail = (
                f"Version {published.number} is held back, and {outcome.current.number} stays current. "
                f"{published.worse} If it is right after all: gossipfl rollback {published.number}"
            )
            log.warning("version held back", version=published.number, detail=detail)
        elif published.worse and not published.held_back:
            detail = f"{published.worse} `gossipfl rollback` returns to the last one."
            log.warning("version is worse", version=published.number, detail=detail)
        log.info(
            "left early" if outcome.left_early else "finished",
            model=self._saver.model_path,
            version=outcome.current.number,
            sha256=outcome.model_sha256[:12],
            agreed_with=len(outcome.agreed_with),
        )
