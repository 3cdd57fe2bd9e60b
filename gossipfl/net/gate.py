"""What a peer with a device key may say: anything of itself, and of others only what they have signed.

Between two holders of the fleet key, nothing here is at work. Such a node signs for all that it passes to a
device. A device signs its own row, work and scores, and passes on the signatures of the rest.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import AsyncIterator, Callable, Mapping, TypeVar

from msgspec.structs import replace

from gossipfl.errors import PeerError
from gossipfl.net.signing import Signer
from gossipfl.net.transport import Channel, Endpoint, Target, Transport
from gossipfl.protocol import messages, wire
from gossipfl.protocol.members import FORGET_SECONDS
from gossipfl.protocol.messages import (
    MAX_MEMBERS,
    MAX_MESSAGE_BYTES,
    Answer,
    Describe,
    Introduce,
    Message,
    Offer,
    Scores,
    Sighting,
    SignedRow,
    Sync,
)
from gossipfl.protocol.orders import OrderBook
from gossipfl.protocol.progress import Ledger
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import History, Member, id_suffix
from gossipfl.protocol.scores import DeviceScore, device_of
from gossipfl.protocol.versions import Version
from gossipfl.protocol.work import Contribution

Entry = TypeVar("Entry", Contribution, DeviceScore)
_ROW, _WORK = "row", "work"


@dataclasses.dataclass(frozen=True)
class _KnownRow:
    """A member's newest signed row."""

    member: Member
    data: bytes
    signature: bytes
    written_at: float


class Gate:
    """Signs what goes to a peer, and checks what comes from one with a device key."""

    def __init__(
        self,
        signer: Signer,
        book: OrderBook,
        clock: Callable[[], float],
        our_row: Callable[[], Member],
        on_refused: Callable[[str], object],
    ) -> None:
        self._signer, self._book, self._clock = signer, book, clock
        self._our_row, self._on_refused = our_row, on_refused
        self._rows: dict[str, _KnownRow] = {}

    def guards(self, channel: Channel) -> bool:
        return bool(channel.device or self._signer.device)

    def guard(self, channel: Channel) -> Channel:
        return _GuardedChannel(self, channel) if self.guards(channel) else channel

    def outgoing(self, data: bytes) -> bytes:
        if not messages.is_packed(data, Sync, Offer, Answer, Scores, Provenance):
            return data
        message = messages.unpack(data)
        if isinstance(message, Sync) and message.sightings:
            message = self._signed_table(message)
        elif isinstance(message, (Offer, Answer)):
            message = dataclasses.replace(message, held=self._signed(_WORK, message.held))
        elif isinstance(message, Scores):
            scores = self._signed(_scores_of(message.member), message.scores)
            verdict = message.verdict and self._signed_version(message.verdict)
            message = Scores(message.member, scores, verdict)
        elif isinstance(message, Provenance):
            ledger = dataclasses.replace(message.ledger, work=self._signed(_WORK, message.ledger.work))
            versions = tuple(map(self._signed_version, message.versions))
            message = replace(
                message, recent=self._signed(_WORK, message.recent), ledger=ledger, versions=versions
            )
        return messages.pack(message)

    def incoming(self, device: str, data: bytes) -> bytes:
        """Raises PeerError."""
        if not device and not messages.is_packed(data, Sync):
            return data
        message = messages.unpack(data)
        if isinstance(message, Sync) and message.sightings:
            message = self._checked_table(device, message)
        elif isinstance(message, Provenance):
            message = self._checked_provenance(device, message)
        elif isinstance(message, (Offer, Answer, Scores, Describe, Introduce)):
            message = self._checked_message(device, message)
        return messages.pack(message)

    # Signing

    def _signed(self, purpose: str, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        device = self._signer.device
        return {
            key: replace(each, signature=self._signer.sign(purpose, _content(key, each)))
            if device in ("", each.node)
            else each
            for key, each in entries.items()
        }

    def _signed_version(self, version: Version) -> Version:
        return replace(version, scores=self._signed(f"scores {version.sha256}", version.scores))

    def _signed_table(self, sync: Sync) -> Sync:
        """Digests cannot be signed, so a device swaps whole tables however large its fleet."""
        device, now = self._signer.device, self._clock()
        vouched = ((wire.encode(each.member), each.age) for each in sync.sightings[: 1 if device else None])
        rows = [SignedRow(data, self._signer.sign(_ROW, data), age) for data, age in vouched]
        sync = replace(
            sync, ledger=dataclasses.replace(sync.ledger, work=self._signed(_WORK, sync.ledger.work))
        )
        if device and (sync.digests or not sync.partial):
            rows += [SignedRow(row.data, row.signature, now - row.written_at) for row in self._rows.values()]
            sync = replace(sync, sightings=sync.sightings[:1], partial=False, digests=b"")
        return replace(sync, signed_rows=tuple(rows))

    # Checking

    def _checked_table(self, device: str, sync: Sync) -> Sync:
        now = self._clock()
        self._rows = {key: row for key, row in self._rows.items() if now - row.written_at <= FORGET_SECONDS}
        rows = [row for each in sync.signed_rows if (row := self._checked_row(device, each, now))]
        if not device:
            return replace(sync, signed_rows=())
        sender = self._own_row(device, sync.sightings[0].member)
        sightings = [Sighting(sender, 0.0), *(each for each in rows if each.member.id != sender.id)]
        allowed = (Sighting(self._allowed(each.member), each.age) for each in sightings[: MAX_MEMBERS + 1])
        ledger = Ledger(self._checked_work(sync.ledger.work), {}, sync.ledger.parents)
        return replace(sync, sightings=tuple(allowed), ledger=ledger, digests=b"", signed_rows=())

    def _checked_row(self, device: str, row: SignedRow, now: float) -> Sighting | None:
        try:
            member = wire.decode(row.data, Member)
        except ValueError:
            raise self._refusal(device, "a row that is not valid") from None
        signer = member.node if member.device_key and member.id.endswith(id_suffix(member.node)) else ""
        if signer in self._book.revoked:
            return None
        known = self._rows.get(member.id)
        if known and member.counter <= known.member.counter:
            return Sighting(known.member, now - known.written_at)
        if not self._signer.is_signed(_ROW, row.data, row.signature, signer):
            raise self._refusal(device, f"a row that {member.node} has not signed")
        if member.id != self._our_row().id and (known or len(self._rows) < MAX_MEMBERS):
            self._rows[member.id] = _KnownRow(member, row.data, row.signature, now - row.age)
        return Sighting(member, row.age)

    def _checked_message(
        self, device: str, message: Offer | Answer | Scores | Describe | Introduce
    ) -> Message:
        member = self._own_row(device, message.member)
        self._check_history(device, member.history)
        member = self._allowed(member)
        if isinstance(message, Introduce):
            return replace(message, member=member)
        if isinstance(message, Describe):
            return dataclasses.replace(message, member=member)
        if isinstance(message, Scores):
            verdict = message.verdict and self._checked_version(device, message.verdict, member)
            return Scores(member, self._checked_scores(_scores_of(member), message.scores, member), verdict)
        return dataclasses.replace(message, member=member, held=self._checked_work(message.held))

    def _checked_provenance(self, device: str, theirs: Provenance) -> Provenance:
        """Its record of other rounds is taken on trust, like its weights: it may predate device keys."""
        me = self._our_row()
        self._check_history(device, theirs.history)
        theirs = replace(theirs, history=self._allowed_history(theirs.history))
        if theirs.lineage != me.lineage or not me.trained:
            return theirs
        for version in theirs.versions[:1]:
            self._checked_version(device, version)
        ledger = dataclasses.replace(theirs.ledger, work=self._checked_work(theirs.ledger.work))
        return replace(theirs, recent=self._checked_work(theirs.recent), ledger=ledger)

    def _own_row(self, device: str, member: Member) -> Member:
        if not (member.node == device and member.device_key and member.id.endswith(id_suffix(device))):
            raise self._refusal(device, f"a row of {member.node} as its own")
        return member

    def _checked_work(self, work: Mapping[str, Contribution]) -> dict[str, Contribution]:
        """An honest device has unsigned counts too, which it has read from rows."""
        return {
            key: each
            for key, each in work.items()
            if self._signer.is_signed(
                _WORK, _content(key, each), each.signature, each.node * key.endswith(id_suffix(each.node))
            )
        }

    def _checked_scores(
        self, purpose: str, scores: Mapping[str, DeviceScore], *senders: Member
    ) -> dict[str, DeviceScore]:
        """Where rows name a state folder, only their nodes score for it. A renamed node has several rows."""
        rows = (*(each.member for each in self._rows.values()), self._our_row(), *senders)
        folders, scorers = {row.device for row in rows}, {(row.device, row.node) for row in rows}

        def is_valid(key: str, score: DeviceScore) -> bool:
            folder = device_of(key)
            signer = score.node if folder not in folders or (folder, score.node) in scorers else ""
            return self._signer.is_signed(purpose, _content(key, score), score.signature, signer)

        return {key: each for key, each in scores.items() if is_valid(key, each)}

    def _checked_version(self, device: str, version: Version, *senders: Member) -> Version:
        if self._checked_scores(f"scores {version.sha256}", version.scores, *senders) != version.scores:
            raise self._refusal(device, "scores that their devices have not signed")
        return version

    def _check_history(self, device: str, history: History) -> None:
        ours = self._our_row().history
        if history.overrules(ours) and not self._allowed_history(history).overrules(ours):
            raise self._refusal(device, "a rollback or a fresh start that the fleet key has not ordered")

    def _allowed(self, member: Member) -> Member:
        return replace(member, history=self._allowed_history(member.history))

    def _allowed_history(self, history: History) -> History:
        known, replaceable = self._our_row().history.replaces, self._book.replaceable
        return replace(
            history, replaces=tuple(each for each in history.replaces if each in replaceable or each in known)
        )

    def _refusal(self, device: str, what: str) -> PeerError:
        self._on_refused(f"{device or 'A peer'} sent {what}.")
        return PeerError(f"it sent {what}")


class GuardedTransport:
    """A `Transport` whose channels pass through a gate."""

    def __init__(self, transport: Transport, gate: Gate) -> None:
        self._transport, self._gate = transport, gate

    @contextlib.asynccontextmanager
    async def open(self, target: Target) -> AsyncIterator[Channel]:
        async with self._transport.open(target) as channel:
            yield self._gate.guard(channel)

    async def look_up(self, endpoint: Endpoint) -> list[Endpoint]:
        return await self._transport.look_up(endpoint)

    def remember(self, peer: str, endpoint: Endpoint) -> None:
        self._transport.remember(peer, endpoint)


class _GuardedChannel:
    """Weights pass as they are. Every control message is read with the same limit, which tells it apart."""

    def __init__(self, gate: Gate, channel: Channel) -> None:
        self.device = channel.device
        self._gate, self._channel = gate, channel

    @property
    def bytes_sent(self) -> int:
        return self._channel.bytes_sent

    async def send(self, data: bytes) -> None:
        await self._channel.send(self._gate.outgoing(data))

    async def receive(self, limit: int, timeout: float | None = None) -> bytes:
        data = await self._channel.receive(limit, timeout)
        return self._gate.incoming(self.device, data) if limit == MAX_MESSAGE_BYTES else data

    def abort(self, reason: str) -> None:
        self._channel.abort(reason)


def _content(key: str, entry: Contribution | DeviceScore) -> bytes:
    subject = device_of(key) if isinstance(entry, DeviceScore) else key
    return wire.encode((subject, replace(entry, signature=b"")))


def _scores_of(member: Member) -> str:
    return f"scores {member.result.published if member.result else ''}"
