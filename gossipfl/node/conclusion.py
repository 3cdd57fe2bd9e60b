"""What a node does with a round's result: it stores, scores, judges and reports it."""

from __future__ import annotations

import asyncio

from gossipfl.errors import GossipError
from gossipfl.node.mailbox import Mailbox, TrainerAwayError
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.members.gossip import Gossip
from gossipfl.node.model.archive import Archive
from gossipfl.node.model.evaluation import Evaluator
from gossipfl.node.model.scoring import Scoresheet
from gossipfl.node.reports.outcome import Outcome
from gossipfl.node.reports.results import Results
from gossipfl.node.runtime import Runtime
from gossipfl.options.definitions import NodeOptions

_RETRY_SECONDS = 10.0


class Conclusion:
    """Where the disk fails, a node that watches waits for it to be mended. Any other ends with the error."""

    def __init__(
        self,
        options: NodeOptions,
        runtime: Runtime,
        mailbox: Mailbox,
        fleet: Fleet,
        gossip: Gossip,
        archive: Archive,
        evaluator: Evaluator,
        scoresheet: Scoresheet,
        results: Results,
    ) -> None:
        self._options, self._runtime, self._mailbox = options, runtime, mailbox
        self._fleet, self._gossip, self._archive = fleet, gossip, archive
        self._evaluator, self._scoresheet, self._results = evaluator, scoresheet, results

    async def store(self) -> None:
        while True:
            await self._results.store(promote=not self._evaluator.last_current(self._fleet.me.device))
            if not (self._results.failure and self._options.watch):
                return
            await self._wait_to_retry(self._results.failure)

    async def evaluate(self) -> None:
        me, options = self._fleet.me, self._options
        max_drop = options.max_drop if options.watch else None
        last_current = self._evaluator.last_current(me.device)
        try:
            score = await self._evaluator.evaluate(me.node, max_drop, last_current)
        except TrainerAwayError:  # it has raised, and will leave. Until then, nothing is judged without it.
            score = await asyncio.Future()
        if score and last_current:
            await self._scoresheet.add_late(self._fleet.me.device, score, last_current)
            await self.store()
        elif score and me.result:
            self._scoresheet.add(me.result.published, {self._fleet.me.device: score})

    async def judge(self) -> None:
        await self._scoresheet.judge(frozenset(filter(self._archive.get, self._evaluator.usable_parents)))
        self._gossip.announce()

    async def report(self) -> Outcome | None:
        """Writes result.json, unless that is done already or the result has changed meanwhile."""
        if not self._evaluator.done:
            return None
        trained = self._mailbox.samples > 0 or self._results.last_reported is not None
        figures = self._evaluator.figures
        while True:
            try:
                return await self._results.report(figures.metrics, trained=trained)
            except GossipError as error:
                if not self._options.watch:
                    raise
                failure = error
            await self._wait_to_retry(failure)

    async def _wait_to_retry(self, error: GossipError) -> None:
        self._runtime.warn_once("result not saved", f"{error} This node keeps trying.")
        await asyncio.sleep(_RETRY_SECONDS)
