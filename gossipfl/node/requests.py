"""Answering what peers and observers ask of a run."""

from __future__ import annotations

import contextlib
from typing import Callable, Union

from gossipfl.errors import UsageError
from gossipfl.net.transport import Channel
from gossipfl.node.exchange.dialling import Exchanges
from gossipfl.node.members.layouts import LayoutCheck
from gossipfl.node.model.adoption import Adoption
from gossipfl.node.model.archive import Archive
from gossipfl.node.model.downloads import Downloads
from gossipfl.node.model.resume import FirstModel
from gossipfl.node.model.rounds import Rounds
from gossipfl.node.model.scoring import Scoresheet
from gossipfl.node.reports.results import Results
from gossipfl.protocol import messages
from gossipfl.protocol.activity import clipped
from gossipfl.protocol.messages import Catalogue, Describe, Fetch, Offer, Receipt, Rollback, Scores
from gossipfl.protocol.orders import Order
from gossipfl.protocol.versions import MAX_REASON

Request = Union[Offer, Describe, Fetch, Scores, Catalogue, Rollback]


class Requests:
    """Hands each conversation to the part that it is for, and replaces the history, which takes several."""

    def __init__(
        self,
        exchanges: Exchanges,
        layouts: LayoutCheck,
        scoresheet: Scoresheet,
        archive: Archive,
        downloads: Downloads,
        adoption: Adoption,
        rounds: Rounds,
        results: Results,
        on_model_replaced: Callable[[], object],
    ) -> None:
        self._exchanges, self._layouts, self._scoresheet = exchanges, layouts, scoresheet
        self._archive, self._downloads, self._adoption = archive, downloads, adoption
        self._rounds, self._results, self._on_model_replaced = rounds, results, on_model_replaced

    async def answer(self, channel: Channel, message: Request) -> None:
        if isinstance(message, Offer):
            await self._exchanges.answer(channel, message)
        elif isinstance(message, Describe):
            await self._layouts.answer(channel, message)
        elif isinstance(message, Scores):
            await self._scoresheet.answer(channel, message)
        elif isinstance(message, Catalogue):
            await channel.send(messages.pack(self._archive.catalogue(message.limit)))
        elif isinstance(message, Rollback):
            await channel.send(messages.pack(Receipt(await self.roll_back_to(message.sha256))))
        elif message.sha256:
            await self._downloads.answer_for_version(channel, message.sha256)
        else:
            await self._downloads.answer(channel)

    async def roll_back_to(self, sha256: str) -> str:
        """Returns once it would outlast a power cut, or with the reason why it was not done."""
        try:
            await self._rounds.roll_back_to(sha256, self._make_way)
        except UsageError as error:
            return clipped(str(error), MAX_REASON)
        self._on_model_replaced()
        await self._results.store()
        return clipped(str(self._results.failure or ""), MAX_REASON)

    async def start_anew(self, order: Order, first: FirstModel) -> None:
        with contextlib.suppress(UsageError):  # it is tried again
            await self._rounds.start_anew(order, first, self._make_way)
            self._on_model_replaced()

    async def _make_way(self, reason: str) -> int:
        exchanges = self._exchanges
        exchanges.suspend_mixing()
        try:
            await exchanges.abort_mixes(reason)
            safe = await self._adoption.keep_unpublished(reason)
        finally:
            exchanges.resume_mixing()
        if exchanges.closed:
            raise UsageError("it is leaving, or reading its data; try again")
        exchanges.abort(reason)  # a whole model may be on its way
        return safe
