"""The control messages: msgpack `[kind, fields]`, checked against their types as they are read.

A conversation is opened by a Sync, a Describe, an Introduce, a Scores, a Catalogue, a Journal, an Offer, a
Fetch, a Command or a Rollback. The first reply is of the same kind, but an Answer for an Offer, a Grant for a
Fetch, and a Receipt for the last two.

Unknown fields are ignored, so a later release may add fields that have defaults. It may add
kinds too: a node only ends the conversation whose kind it does not know.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Optional, Tuple, TypeVar, Union, get_args

import msgspec
from msgspec import Meta
from typing_extensions import Annotated

from gossipfl.errors import PeerError
from gossipfl.protocol import records, wire
from gossipfl.protocol.digests import DIGEST
from gossipfl.protocol.journal import Journal
from gossipfl.protocol.orders import SignedOrder, SignedOrders
from gossipfl.protocol.progress import Ledger
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import Amount, Count, Id, Member
from gossipfl.protocol.versions import Reason, Scoresheet, Version
from gossipfl.protocol.work import Contributions
from gossipfl.weights.layout import Layout
from gossipfl.weights.tensor_bytes import is_pickle

VERSION = 3
MAX_MESSAGE_BYTES = wire.MAX_BYTES
MAX_MEMBERS = 4096
MAX_VERSIONS = 1024

Share = Annotated[float, Meta(ge=0, le=1)]


@dataclass(frozen=True)
class Sighting:
    """A row of a member table, with its age."""

    member: Member
    age: Amount  # seconds since the member wrote this row; an age needs no common clock


class SignedRow(msgspec.Struct, frozen=True, array_like=True):
    """A row as its signer wrote it, with any fields that those who pass it on do not know."""

    data: bytes
    signature: records.Signature
    age: Amount


class Sync(msgspec.Struct, frozen=True):
    """A member table, the sender's own row first. An observer's is empty."""

    sightings: Annotated[Tuple[Sighting, ...], Meta(max_length=MAX_MEMBERS + 1)] = ()
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    partial: bool = False  # it holds only the rows that the reader is known to lack
    digests: Annotated[bytes, Meta(max_length=MAX_MEMBERS * DIGEST.itemsize)] = msgspec.field(
        default=b"", name="pulses"
    )
    signed_rows: Annotated[Tuple[SignedRow, ...], Meta(max_length=MAX_MEMBERS + 1)] = ()  # for device keys
    order_digest: Id = ""
    orders: SignedOrders = ()  # all that the sender has, unless the reader is known to have them


@dataclass(frozen=True)
class Describe:
    """A whole layout, swapped only to explain a mismatch."""

    member: Member
    layout: Layout


@dataclass(frozen=True)
class Adapts:
    """Follows a Describe: whether the sender would change its layout, given the other's."""

    would: bool


@dataclass(frozen=True)
class TaskInfo:
    """What a node with a built-in task holds, or, once `recipe` is set, what it has settled on."""

    classes: records.Classes = ()
    summary: records.Json = ""
    recipe: records.Json = ""
    scaling: records.Json = ""
    insists: bool = False  # its user chose the classes, the model or the input size

    def __post_init__(self) -> None:
        records.check_classes(self.classes, "The task")


class Introduce(msgspec.Struct, frozen=True):
    """Swapped by nodes with a built-in task, until they agree on its classes and recipe."""

    member: Member
    task_info: TaskInfo = msgspec.field(name="brief")


class MixTerms(msgspec.Struct, frozen=True, array_like=True):
    """One side's conditions for mixing. Fields may only be added at the end."""

    dense: bool = False  # either side can insist on that
    factoring: Id = ""  # names the tensors that it trains
    bases: Id = ""  # the exchange that left the low-rank bases which it shares with the other side
    reference: Id = ""  # the same, for a dense exchange
    moments: bool = False  # it would share Adam's second moments
    max_share: Share = 1.0  # the furthest that it may move, given its other exchanges
    round_trip: Amount = 0  # the least that its calls to the other side have taken


@dataclass(frozen=True)
class Offer:
    """Proposes an exchange."""

    member: Member
    exchange: Id  # names the bases or the reference that it leaves
    terms: MixTerms = field(default_factory=MixTerms)
    held: Contributions = field(default_factory=dict)  # by the sender's model, since its round began


@dataclass(frozen=True)
class Answer:
    """Accepts an Offer, or declines it as `busy`."""

    member: Member
    terms: MixTerms = field(default_factory=MixTerms)
    busy: bool = False
    held: Contributions = field(default_factory=dict)


@dataclass(frozen=True)
class Receipt:
    """The sender has received everything, and holds the new model."""

    refusal: Reason = ""  # of a Command or a Rollback


@dataclass(frozen=True)
class Fetch:
    """Asks for a copy of the model. It carries no row, so whoever asks stays out of the fleet."""

    sha256: Id = ""  # of a kept version; otherwise, the model that the node holds


@dataclass(frozen=True)
class Grant:
    """Sent at once. Unless `busy` or `absent`, a Provenance or a Version follows, and then the model."""

    busy: bool = False
    seconds: Amount = 0  # until it is worth asking again, if busy; else the longest that the copy may take
    absent: bool = False  # the node does not keep that version


@dataclass(frozen=True)
class Scores:
    """All the scores of a published version that the sender knows, or else the verdict that it has."""

    member: Member
    scores: Scoresheet = field(default_factory=dict)
    verdict: Optional[Version] = None


@dataclass(frozen=True)
class Catalogue:
    """The versions that a node knows, the oldest first. An empty one asks for them, and carries no row."""

    versions: Annotated[Tuple[Version, ...], Meta(max_length=MAX_VERSIONS)] = ()
    stored: Annotated[Tuple[Id, ...], Meta(max_length=MAX_VERSIONS)] = ()  # those whose model it has
    current: Id = ""
    limit: Count = MAX_VERSIONS  # asks for only the current one and this many of the latest


@dataclass(frozen=True)
class Rollback:
    """Asks a node that keeps this version to make it the fleet's current one."""

    sha256: Id
    order: Optional[SignedOrder] = None


@dataclass(frozen=True)
class Command:
    """Gives a new order to one node, from which it spreads."""

    order: SignedOrder


Message = Union[
    Sync,
    Describe,
    Adapts,
    Introduce,
    Offer,
    Answer,
    Provenance,
    Receipt,
    Fetch,
    Grant,
    Version,
    Scores,
    Catalogue,
    Rollback,
    Command,
    Journal,
]
M = TypeVar("M", bound=Message)
_NAMES = {kind: kind.__name__ for kind in get_args(Message)}
_KINDS: dict[str, Any] = {name: kind for kind, name in _NAMES.items()}
_ENVELOPE: Any = Tuple[str, Any]


def pack(message: Message) -> bytes:
    return wire.encode([_NAMES[type(message)], message])


def is_packed(data: bytes, *kinds: type[Message]) -> bool:
    """Whether our own `pack` has made this from one of these kinds."""
    return data.startswith(tuple(b"\x92" + wire.encode(_NAMES[kind]) for kind in kinds))


def unpack(data: bytes) -> Message:
    try:
        kind, fields = wire.decode(data, _ENVELOPE)
        if kind not in _KINDS:
            raise ValueError(f"there is no kind {kind[:40]!r}")
        message: Message = wire.validate(fields, _KINDS[kind])
    except ValueError as error:
        if is_pickle(data):
            raise PeerError("it sent a pickle, which gossipfl never loads") from None
        raise PeerError(f"it sent a message that is not valid ({error!s:.100})") from None
    return message


def expect(kind: type[M], data: bytes) -> M:
    message = unpack(data)
    if not isinstance(message, kind):
        raise PeerError(f"it sent {type(message).__name__} where {kind.__name__} belongs")
    return message
