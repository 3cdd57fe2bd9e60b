"""Moving a whole model one way."""

from __future__ import annotations

from functools import partial

from gossipfl.errors import PeerError
from gossipfl.node.exchange.conversation import Conversation
from gossipfl.node.exchange.peer_filter import PeerFilter
from gossipfl.node.mailbox import job_timeout_for
from gossipfl.node.model.adoption import Adoption
from gossipfl.node.model.state import ModelState
from gossipfl.node.runtime import Runtime
from gossipfl.protocol import messages
from gossipfl.protocol.messages import MAX_MESSAGE_BYTES, Receipt
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import Member
from gossipfl.weights import delta, tensor_bytes
from gossipfl.weights.layout import Layout

_SLOW_COPY_BYTES_PER_SECOND = 5e6  # allows a small board the time to serialise, check or save a model


class Transfers:
    """Gives our model to a peer, or takes the peer's."""

    def __init__(
        self,
        runtime: Runtime,
        layout: Layout,
        model: ModelState,
        adoption: Adoption,
        peer_filter: PeerFilter,
        timeout: float,
    ) -> None:
        self._offload = runtime.offload
        self._compared = [spec.name for spec in layout.tensors] if layout.size > delta.FROM_VALUES else []
        self._model, self._adoption, self._filter, self._timeout = model, adoption, peer_filter, timeout

    def postpones_taking(self, theirs: Member) -> bool:
        return self._model.postpones_taking(theirs)

    async def give(self, talk: Conversation) -> None:
        began = talk.now()
        provenance, data = await self._model.export()
        talk.add("snapshot", began, len(data))
        if names := self._compared:
            theirs = await talk.receive(delta.HASH_BYTES * len(names), self._wait_for(talk.theirs))
            note, data = await self._offload(delta.subtract, names, data, theirs)
            await talk.send(b"-" + note)
        await talk.send(messages.pack(provenance))
        await talk.send(data)
        messages.expect(Receipt, await talk.receive(MAX_MESSAGE_BYTES, self._wait_for(talk.theirs)))
        self._model.met()
        talk.end(whole_model="given")

    async def take(self, talk: Conversation, reason: str) -> None:
        names, note = self._compared, b""
        if names:
            await talk.send(await self._model.with_tensors(partial(delta.hashes, names)))
            note = (await talk.receive(1 + delta.HASH_BYTES + len(names), self._wait_for(talk.theirs)))[1:]
        provenance = messages.expect(
            Provenance, await talk.receive(MAX_MESSAGE_BYTES, self._wait_for(talk.theirs))
        )
        data = await talk.receive(8 * self._model.value_count + tensor_bytes.MAX_HEADER_BYTES)
        began = talk.now()
        try:
            if note and not (
                data := await self._model.with_tensors(partial(delta.restore, names, note, data))
            ):
                raise PeerError("we have trained a tensor that it left out")
            await self._adoption.take(provenance, data, talk.theirs, reason, talk.ours)
        except ValueError as error:
            raise self._filter.refuse(talk.theirs, "model refused", error) from None
        self._filter.model_replaced()
        talk.add("decode", began, len(data))
        self._model.met()
        await talk.send(messages.pack(Receipt()))
        talk.end(whole_model="taken")

    def _wait_for(self, theirs: Member) -> float:
        copying = 4 * self._model.value_count / _SLOW_COPY_BYTES_PER_SECOND
        return self._timeout + job_timeout_for(theirs.step_seconds) + copying
