"""An exchange under way, and its debug log: what is mixed, and each stage's time and bytes.

Unless the node is debugging when an exchange begins, nothing is timed or built.
"""

from __future__ import annotations

import time
from typing import Callable

from gossipfl.net.transport import Channel
from gossipfl.observe.logs import Log
from gossipfl.protocol import messages
from gossipfl.protocol.messages import Answer, Offer
from gossipfl.protocol.records import Member
from gossipfl.weights.packing import Packing


class Conversation:
    """An exchange whose handshake is done: both sides' words, and a channel that sums each stage's costs."""

    def __init__(
        self,
        log: Log,
        channel: Channel,
        offer: Offer,
        answer: Answer,
        handshake_seconds: float,
        *,
        dialling: bool,
    ) -> None:
        self.offer, self.answer, self.dialling = offer, answer, dialling
        self.their_side: Offer | Answer = answer if dialling else offer
        self.ours: Member = offer.member if dialling else answer.member
        self.theirs: Member = self.their_side.member
        self.debugging = log.debugging
        self._log, self._channel = log, channel
        self._sums: dict[str, tuple[float, int]] = {}  # of seconds and bytes, over a model's parts
        if self.debugging:
            self._sums["handshake"] = (
                handshake_seconds,
                len(messages.pack(offer)) + len(messages.pack(answer)),
            )

    async def send(self, data: bytes) -> None:
        began = self.now()
        await self._channel.send(data)
        self.add("send", began, len(data))

    async def receive(self, limit: int, timeout: float | None = None) -> bytes:
        began = self.now()
        data = await self._channel.receive(limit, timeout)
        self.add("receive", began, len(data))
        return data

    def describe(self, packing: Packing, bits: int, *, dense: bool, with_shapes: bool) -> None:
        if not self.debugging:
            return
        specs, peer = [slot.spec for slot in packing.slots], self.theirs.node
        if with_shapes:
            self._log.debug("tensor shapes", peer=peer, shapes={spec.name: spec.shape for spec in specs})
        values = sum(spec.size for spec in specs)
        self._log.debug(
            "mixing",
            peer=peer,
            tensors=len(specs),
            values=values,
            bits=bits,
            dense=dense,
            dialled=self.dialling,
        )

    def now(self) -> float:
        return time.perf_counter() if self.debugging else 0.0

    def add(self, stage: str, began: float, size: int) -> None:
        if self.debugging:
            seconds, earlier = self._sums.get(stage, (0.0, 0))
            self._sums[stage] = (seconds + time.perf_counter() - began, earlier + size)

    def applying(self, apply: Callable[[], None], size: int) -> Callable[[], None]:
        """The last stage runs in the trainer's thread, after the exchange has ended."""

        def timed() -> None:
            began = time.perf_counter()
            apply()
            seconds = round(time.perf_counter() - began, 6)
            self._log.debug("pull applied", peer=self.theirs.node, seconds=seconds, bytes=size)

        return timed if self.debugging else apply

    def end(self, **fields: str) -> None:
        if self.debugging:
            stages = {
                stage: {"seconds": round(seconds, 6), "bytes": size}
                for stage, (seconds, size) in self._sums.items()
            }
            self._log.debug("exchange stages", peer=self.theirs.node, **fields, **stages)
