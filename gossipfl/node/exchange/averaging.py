"""Working out a pull with a peer, at low rank or densely. Nothing here changes the model."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Awaitable, Callable, Generic, Iterator, TypeVar

import numpy as np

from gossipfl.adapters.base import Adapter
from gossipfl.errors import PeerError
from gossipfl.node.exchange.conversation import Conversation
from gossipfl.node.exchange.peer_filter import PeerFilter
from gossipfl.node.mailbox import Mailbox, TrainerAwayError, job_timeout_for
from gossipfl.node.model.state import ModelState
from gossipfl.node.runtime import Runtime
from gossipfl.weights import codec, guards, mixing, moments
from gossipfl.weights.low_rank import Bases, Factoring, LowRankMixer
from gossipfl.weights.mixing import Mixer, Terms
from gossipfl.weights.packing import Packing
from gossipfl.weights.pull import Gap, Pull, relative_gaps
from gossipfl.weights.tensor_bytes import Array, Tensors

T = TypeVar("T")

_BUFFERED_BYTES = 2**16  # both sides can send this much before either reads


@dataclass(frozen=True)
class Averaged(Generic[T]):
    """One side's outcome."""

    pull: Pull
    gap: Gap | None  # not known to a side that does not move
    moments: Pull | None
    frozen: frozenset[str]  # our weights that were not being trained
    shared: T  # the pair's next bases or reference


@dataclass(frozen=True)
class _Look(Generic[T]):
    """What the trainer has handed over, at one moment."""

    weights: T
    moments: Tensors | None
    frozen: frozenset[str]
    revision: int  # of the model


class Averaging:
    """Asks the trainer for our side, swaps it with the peer's, and holds both to the guards."""

    def __init__(
        self,
        runtime: Runtime,
        mailbox: Mailbox,
        adapter: Adapter,
        model: ModelState,
        peer_filter: PeerFilter,
        packing: Packing,
        timeout: float,
    ) -> None:
        self._runtime, self._mailbox, self._adapter, self._model = runtime, mailbox, adapter, model
        self._filter, self._packing, self._timeout = peer_filter, packing, timeout

    async def low_rank(
        self, talk: Conversation, factoring: Factoring, bases: Bases, share: float
    ) -> Averaged[Bases]:
        look = await self._look(
            talk, factoring, lambda: self._adapter.project(factoring, bases), factoring.bytes
        )
        began = talk.now()
        with self._guarding_ours(look.revision):
            mixer = LowRankMixer(factoring, bases, look.weights, dialling=talk.dialling)
        ours = mixer.encode()
        talk.add("encode", began, len(ours))
        data, moment_pull = await self._swap(talk, ours, factoring.bytes, factoring, look.moments, share)
        with self._guarding_theirs(talk, len(data)):
            pull, gap, following = mixer.absorb(data, share)
        return Averaged(pull, gap if share else None, moment_pull, look.frozen, following)

    async def dense(
        self, talk: Conversation, factoring: Factoring, reference: Array | None, terms: Terms, share: float
    ) -> Averaged[Array]:
        """It overwrites `reference`, also if it fails."""
        packing, flat, moment_pull = self._packing, self._packing.zeros(), None
        look = await self._look(talk, factoring, lambda: self._adapter.read_into(packing, flat), flat.nbytes)
        if reference is None or look.moments is not None:
            ours = (
                b"-"
                if reference is not None
                else await self._runtime.offload(mixing.checksums, packing, flat)
            )
            theirs, moment_pull = await self._swap(talk, ours, len(ours), factoring, look.moments, share)
            reference = (
                mixing.first_reference(packing, flat, ours, theirs) if reference is None else reference
            )
        our_buffers = flat[packing.weights_size :].copy()
        our_norm, mixer = _norm(flat[: packing.weights_size]), Mixer(packing, flat, reference, terms)
        await self._stream(talk, mixer, look.revision)
        pull, gap = mixer.pull(), None
        if share:
            distance = _norm(flat[: packing.weights_size]) / share
            count = factoring.whole_values - factoring.vector_values
            statistics = relative_gaps(our_buffers, flat[packing.weights_size :])[:count]
            gap = Gap(distance, distance, our_norm, factoring.direction(pull.weights), statistics)
        return Averaged(pull, gap, moment_pull, look.frozen, reference)

    async def _look(
        self, talk: Conversation, factoring: Factoring, read: Callable[[], T], size: int
    ) -> _Look[T]:
        adapter, revision, began = self._adapter, self._model.revision, talk.now()
        with_moments = talk.offer.terms.moments and talk.answer.terms.moments

        def look() -> _Look[T]:
            weights, second = read(), adapter.second_moments(factoring) if with_moments else None
            return _Look(weights, second, frozenset(adapter.frozen()), revision)

        try:
            found = await self._mailbox.ask(look)
        except TrainerAwayError:
            raise PeerError("our trainer is away from step()") from None
        talk.add("snapshot", began, size)
        return found

    async def _swap(
        self,
        talk: Conversation,
        data: bytes,
        limit: int,
        factoring: Factoring,
        means: Tensors | None,
        share: float,
    ) -> tuple[bytes, Pull | None]:
        """Returns the peer's message, and the pull on our second moments if both sides send theirs."""
        ours = [data] if means is None else [data, moments.encode(factoring, means)]
        theirs: list[bytes] = []

        async def send() -> None:
            for each in ours:
                await talk.send(each)

        async def receive() -> None:
            theirs.append(await talk.receive(limit, self._wait_for_step(talk)))
            if means is not None:
                theirs.append(await talk.receive(moments.max_bytes(factoring)))

        await _both_ways(send, receive, in_turn=sum(map(len, ours)) <= _BUFFERED_BYTES)
        if means is None:
            return theirs[0], None
        with self._guarding_theirs(talk, len(theirs[1])):
            return theirs[0], moments.pull_between(factoring, ours[1], theirs[1], share)

    async def _stream(self, talk: Conversation, mixer: Mixer, revision: int) -> None:
        """Coding overlaps the transfer.

        A part is coded on the event loop: it takes about a millisecond, and a thread would add half again.
        """

        def encode(index: int) -> bytes:
            began = talk.now()
            with self._guarding_ours(revision):
                data = mixer.encode(index)
            talk.add("encode", began, len(data))
            return data

        parts, first, encoded = len(self._packing.parts), encode(0), asyncio.Semaphore(1)

        async def send() -> None:
            await talk.send(first)
            for index in range(1, parts):
                await asyncio.sleep(0)
                data = encode(index)
                encoded.release()
                await talk.send(data)

        async def receive() -> None:
            for index in range(parts):
                data = await talk.receive(codec.MAX_PART_BYTES, self._wait_for_step(talk))
                await encoded.acquire()
                with self._guarding_theirs(talk, len(data)):
                    mixer.absorb(index, data)

        await _both_ways(send, receive, in_turn=parts == 1 and len(first) <= _BUFFERED_BYTES)

    def _wait_for_step(self, talk: Conversation) -> float:
        return self._timeout + job_timeout_for(talk.theirs.step_seconds)

    @contextlib.contextmanager
    def _guarding_ours(self, revision: int) -> Iterator[None]:
        try:
            yield
        except guards.UnsoundError as error:
            if revision == self._model.revision:  # or a capture has seen the same weights first
                self._model.roll_back(error)
            raise PeerError("our own weights have diverged") from None

    @contextlib.contextmanager
    def _guarding_theirs(self, talk: Conversation, size: int) -> Iterator[None]:
        began = talk.now()
        try:
            yield
        except guards.OutlierError as error:
            self._model.set_diverged(talk.theirs.mixes)
            raise PeerError(f"our own weights have run away: {error}") from None
        except ValueError as error:
            raise self._filter.refuse(talk.theirs, "weights refused", error) from None
        talk.add("decode", began, size)


async def _both_ways(
    send: Callable[[], Awaitable[None]], receive: Callable[[], Awaitable[None]], *, in_turn: bool
) -> None:
    if in_turn:
        await send()
        await receive()
        return
    directions = [asyncio.ensure_future(send()), asyncio.ensure_future(receive())]
    try:
        await asyncio.gather(*directions)
    except BaseException:
        for direction in directions:
            direction.cancel()
        await asyncio.wait(directions)
        raise


def _norm(flat: Array) -> float:
    with np.errstate(all="ignore"):  # the guards report a model that has diverged
        return float(np.linalg.norm(flat))
