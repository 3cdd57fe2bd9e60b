"""What nodes say about themselves. The types carry the limits that are checked where a record enters."""

from __future__ import annotations

import hashlib
from enum import Enum
from functools import lru_cache
from typing import Dict, Optional, Sequence, Tuple

from msgspec import Meta, Struct, field
from typing_extensions import Annotated

from gossipfl.errors import UsageError
from gossipfl.protocol.activity import Activity, Detail, ShortId
from gossipfl.protocol.board import Board

MAX_TEXT = 128
MAX_ADDRESSES = 16
MAX_METRICS = 32
MAX_ASIDE = 16
MAX_LINKS = 8
MAX_REPLACED = 16
MAX_COUNT = 2**53
MAX_CLASSES = 10_000  # of a built-in task
MAX_CLASS_CHARS = 256
MAX_JSON_CHARS = 2**20  # of a built-in task's summary, recipe or scaling

Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Id = Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,64}\Z")]
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Signature = Annotated[bytes, Meta(max_length=256)]
Amount = Annotated[float, Meta(ge=0, le=1e18)]
Measure = Annotated[float, Meta(ge=-1e300, le=1e300)]
Classes = Annotated[Tuple[str, ...], Meta(max_length=MAX_CLASSES)]
Json = Annotated[str, Meta(max_length=MAX_JSON_CHARS)]


def check_classes(names: Sequence[str], owner: str) -> None:
    """Raises UsageError for a built-in task's class list that peers would refuse."""
    if len(names) > MAX_CLASSES:
        raise UsageError(f"{owner} has {len(names):,} classes, and the limit is {MAX_CLASSES:,}.")
    for name in names:
        if len(name) > MAX_CLASS_CHARS:
            raise UsageError(
                f"{owner} has a class named {name[:40]!r}..., and the limit is {MAX_CLASS_CHARS} characters."
            )
        if name.encode(errors="replace").decode() != name:
            raise UsageError(f"{owner} has a class named {name[:40]!r}, which is not UTF-8. Rename it.")


@lru_cache(maxsize=64)
def short_hash(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:8]


def id_suffix(device: str) -> str:
    """Ends the id of each process with this device key, so that none can take another node's id."""
    return short_hash("device", device) if device else ""


class State(str, Enum):
    """What a node tells its peers that it is doing."""

    STARTING = "starting"  # has no model yet
    WAITING = "waiting"  # has a model and has not begun to train
    TRAINING = "training"
    FINISHING = "finishing"  # has just ended its training and still mixes as an equal
    FOLLOWING = "following"  # only copies from the others
    FINISHED = "finished"
    LEFT = "left"


WILL_TRAIN = (State.WAITING, State.TRAINING)


class Lineage(Struct, frozen=True):
    """A round, and the first weights that it descends from. Only models of one lineage are mixed."""

    start: Id = ""  # a hash of the first weights
    supplied: bool = False  # they were the user's, not random
    round: Count = 1
    base: Id = ""  # a hash of what the round began from
    merges: Count = 0  # how many rounds in a row, up to this one, began with a merge

    @property
    def tag(self) -> str:
        return short_hash(self.start, self.round, self.base)


class History(Struct, frozen=True):
    """Names a line of versions. `--fresh` and `rollback` begin a new one, which replaces those they saw."""

    id: Id = ""  # it begins with its depth, so later ones sort higher
    replaces: Annotated[Tuple[Id, ...], Meta(max_length=MAX_REPLACED)] = ()
    joined: Annotated[Tuple[Id, ...], Meta(max_length=MAX_REPLACED)] = ()  # others, merged into this one

    @classmethod
    def first(cls, random_hex: str) -> History:
        return cls(f"0000{random_hex}")

    @property
    def depth(self) -> int:
        return int(self.id[:4] or "0", 16)

    @property
    def ids(self) -> tuple[str, ...]:
        return (self.id, *self.joined)

    def successor(self, random_hex: str) -> History:
        return History(f"{min(self.depth + 1, 0xFFFF):04x}{random_hex}").replacing(*self.ids, *self.replaces)

    def replacing(self, *ids: str) -> History:
        replaces = self._latest({*self.replaces, *ids})
        return History(self.id, replaces, self._latest({*self.joined}.difference(replaces)))

    def joining(self, *ids: str) -> History:
        """What replaces one of these replaces the merged history too, or a merge could undo a rollback."""
        return History(self.id, self.replaces, self._latest({*self.joined, *ids}.difference(self.replaces)))

    def overrules(self, other: History) -> bool:
        return self._rejects(other) and not other._rejects(self)

    def _rejects(self, other: History) -> bool:
        return any(each in self.replaces for each in other.ids)

    def _latest(self, ids: set[str]) -> tuple[str, ...]:
        return tuple(sorted(ids - {self.id, ""})[-MAX_REPLACED:])


class Result(Struct, frozen=True, order=True):
    """How a round has ended. Of two in one lineage, the greater wins."""

    work: Count
    published: Id  # the hash of the version that the round made
    held_back: bool = False
    votes: Count = 0  # 0 while the version is being scored, and then 1 more than the devices that scored it
    sha256: Id = ""  # of the model that the node holds: the published one, unless that is held back
    number: Count = 0  # that model's version number, once scored, so that all nodes use the same

    @property
    def models(self) -> tuple[str, str]:
        return self.published, self.sha256


class Statement(Struct, frozen=True, array_like=True):
    """A device's data, as it counts in a round's budget. Of two by one device, the greater stamp stands."""

    stamp: Count
    node: Text
    data_id: Text
    samples: Count
    changed: Count  # samples that the round's first model has not been trained on
    epochs_done: Amount = 0  # by that model, on the other samples


class Member(Struct, frozen=True):
    """One process's row in the member table. Only that process writes it. `name=` is the wire's name."""

    id: Id
    node: Text
    counter: Count = 0
    addresses: Annotated[Tuple[Text, ...], Meta(max_length=MAX_ADDRESSES)] = ()
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    state: State = State.STARTING
    fresh: bool = False  # started with --fresh a moment ago
    wait_for: Count = 1

    layout: Id = ""  # a digest
    lineage: Lineage = Lineage()
    history: History = History()
    work: Count = 0  # samples that its model's history has been trained on, by anyone
    earlier_work: Count = 0  # the part of that from before this round
    isolated: bool = field(default=True, name="apart")  # its model has not met another lately
    cut_off: bool = False  # some node is alive, and cannot be called from here
    # While any node is cut off: the peers that it calls, so that all can tell if the fleet is connected
    links: Annotated[Tuple[ShortId, ...], Meta(max_length=MAX_LINKS)] = ()
    relays: bool = False  # it does not train, and mixes as an equal so that others' work passes through it
    diverged: bool = field(default=False, name="astray")  # its weights have run away, and it needs a peer's
    holding: bool = False  # its BatchNorm layers are held at the fleet's statistics
    unsettled: bool = False  # its training has ended, and one of its links still owes closing exchanges
    result: Optional[Result] = None
    # The peers that it found faulty
    set_aside: Annotated[Tuple[Id, ...], Meta(max_length=MAX_ASIDE)] = field(default=(), name="aside")

    scoresheet: Id = ""  # a digest of the scores that it knows of the published version
    version: Count = 0  # the number of the one in its model.safetensors
    last_version: Count = 0  # the highest number that it knows to be taken

    evaluates: bool = False  # it scores versions
    standby: bool = False  # it stays, and joins each new round
    reopens: bool = False  # it does not stay, but will open a round once it has reported this result
    idle: bool = False  # it should train, and has taken no step for some seconds
    stalled: bool = False  # that has lasted for so long that it is not waited for

    device: Text = ""  # names its state folder, across restarts
    data_id: Text = ""
    samples: Count = 0
    statement: Optional[Statement] = None  # once its data counts in this round's budget
    epochs: Amount = 0
    weight: Amount = 0

    trained: Count = 0  # by this process, in this lineage
    speed: Amount = 0  # samples per second
    step_seconds: Amount = 0
    progress: Amount = 0
    metrics: Annotated[Dict[Text, Measure], Meta(max_length=MAX_METRICS)] = field(default_factory=dict)
    board: Optional[Board] = None
    activity: Optional[Activity] = None
    device_key: bool = False  # it holds one, and not the fleet key
    last_order: Count = 0  # the highest number among the orders that it has heard
    pause_ordered: bool = False
    held: bool = False  # that order keeps its trainer waiting
    failure: Detail = ""  # the error with which it left

    @property
    def round_work(self) -> int:
        return max(self.work - self.earlier_work, 0)

    @property
    def paused(self) -> bool:
        """By heat or by an order. It follows the others only meanwhile: its training has not ended."""
        return self.held or (self.board is not None and self.board.too_hot)

    @property
    def mixes(self) -> bool:
        """Whether it is a link in the neighbour graph."""
        sound = not (self.diverged or self.stalled)
        equal = self.state in (State.TRAINING, State.FINISHING) or self.relays
        return equal and self.weight > 0 and sound
