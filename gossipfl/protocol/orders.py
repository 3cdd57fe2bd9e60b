"""Orders: signed, numbered records that every node keeps and passes on. None depends on a node's clock."""

from __future__ import annotations

import hashlib
import heapq
from enum import Enum
from itertools import count, takewhile
from typing import Iterable, Tuple

from msgspec import Meta, Struct
from typing_extensions import Annotated

from gossipfl.protocol import wire
from gossipfl.protocol.records import Count, History, Id, Lineage, Member, Text

MAX_ORDERS = 4096
MAX_NAMED = 64  # nodes, histories or other orders in one order
MAX_EPOCHS, MAX_RATE = 1e6, 1e3
_RECENT = 64  # orders that are kept though later ones have superseded them
_MAX_BYTES = 2**16


class Kind(str, Enum):
    """All that can be ordered."""

    PAUSE = "pause"
    RESUME = "resume"
    STOP = "stop"
    TRAIN = "train"
    REVOKE = "revoke"
    ROLLBACK = "rollback"  # the model travels as any other; this lets device keys replace `histories` by it


class Order(Struct, frozen=True, omit_defaults=True):
    """What the holder of the fleet key asks."""

    number: Count
    kind: Kind
    fleet: Text
    nodes: Annotated[Tuple[Text, ...], Meta(max_length=MAX_NAMED)] = ()  # none stands for all
    histories: Annotated[Tuple[Id, ...], Meta(max_length=MAX_NAMED)] = ()  # those that may be replaced
    cancels: Annotated[Tuple[Count, ...], Meta(max_length=MAX_NAMED)] = ()  # TRAIN orders that were waiting
    # For STOP: a sample of the fleet. A node that has met none of them has joined since, and does not obey.
    witnesses: Annotated[Tuple[Text, ...], Meta(max_length=MAX_NAMED)] = ()
    # For TRAIN. 0 leaves a setting to each node.
    epochs: Annotated[float, Meta(ge=0, le=MAX_EPOCHS)] = 0
    lr: Annotated[float, Meta(ge=0, le=MAX_RATE)] = 0
    fresh: bool = False
    start: Id = ""  # of the lineage, unless it is fresh
    round: Count = 1

    @property
    def tag(self) -> str:
        """Ends the start and the history that a fresh one begins."""
        return f"{self.number:014x}"

    def is_for(self, node: str) -> bool:
        return not self.nodes or node in self.nodes

    def opened(self, lineage: Lineage) -> bool:
        """Whether this is the round that it asks for."""
        same_start = lineage.start.endswith(self.tag) if self.fresh else lineage.start == self.start
        return self.kind is Kind.TRAIN and same_start and lineage.round == self.round


class SignedOrder(Struct, frozen=True, array_like=True):
    """An order as it travels and is stored."""

    data: Annotated[bytes, Meta(max_length=_MAX_BYTES)]
    signature: Annotated[bytes, Meta(max_length=256)]

    def read(self) -> Order:
        """Raises ValueError."""
        return wire.decode(self.data, Order)


SignedOrders = Annotated[Tuple[SignedOrder, ...], Meta(max_length=MAX_ORDERS)]


class OrderBook:
    """The orders that a process has accepted. Books that have heard the same ones are equal."""

    def __init__(self) -> None:
        self._orders: dict[SignedOrder, Order] = {}  # the oldest first
        self._sum_up()

    def __contains__(self, signed: SignedOrder) -> bool:
        return signed in self._orders

    def signed(self) -> tuple[SignedOrder, ...]:
        return tuple(self._orders)

    def add(self, checked: Iterable[tuple[SignedOrder, Order]]) -> list[Order]:
        """Returns those that are new, the oldest first."""
        before = self._orders
        both = sorted({**before, **dict(checked)}.items(), key=lambda each: (each[1].number, each[0].data))
        latest = {_subject(order): signed for signed, order in both}
        kept = {*latest.values(), *(signed for signed, _ in both[-_RECENT:])}
        both = [each for each in both if each[0] in kept]
        surplus = [signed for signed, order in both if order.kind is not Kind.REVOKE]
        dropped = set(surplus[: max(len(both) - MAX_ORDERS, 0)])
        self._orders = dict([each for each in both if each[0] not in dropped][:MAX_ORDERS])
        self._sum_up()
        return [order for signed, order in self._orders.items() if signed not in before]

    def pauses(self, node: str) -> bool:
        last = self._last(node, Kind.PAUSE, Kind.RESUME)
        return last is not None and last.kind is Kind.PAUSE

    def stop_for(self, node: str) -> Order | None:
        """A later order to go on cancels it, for a device that has been off."""
        last = self._last(node, Kind.STOP, Kind.RESUME, Kind.TRAIN)
        return last if last and last.kind is Kind.STOP else None

    def opening(self, lineage: Lineage) -> Order | None:
        """The order that asks for this round."""
        return next((each for each in self._training if each.opened(lineage)), None)

    def asks_for_round_after(self, lineage: Lineage) -> bool:
        return self.opening(Lineage(lineage.start, round=lineage.round + 1)) is not None

    def fresh_start_for(self, history: History) -> Order | None:
        fresh = (each for each in self._training if each.fresh)
        return next((each for each in fresh if not set(each.histories).isdisjoint(history.ids)), None)

    def waiting(self, member: Member) -> list[Order]:
        """The orders to train whose rounds this node has yet to open, in their turn."""
        fresh, start = self.fresh_start_for(member.history), member.lineage.start
        rounds = (self.opening(Lineage(start, round=each)) for each in count(member.lineage.round + 1))
        return list(filter(None, [fresh, *takewhile(bool, rounds)]))

    def _last(self, node: str, *kinds: Kind) -> Order | None:
        orders = reversed(self._orders.values())
        return next((each for each in orders if each.kind in kinds and each.is_for(node)), None)

    def _sum_up(self) -> None:
        orders = list(self._orders.values())
        self.cancelled = frozenset(number for each in orders for number in each.cancels)
        standing = (each for each in reversed(orders) if each.number not in self.cancelled)
        self._training = [each for each in standing if each.kind is Kind.TRAIN]
        self.last_number = max((each.number for each in orders), default=0)
        self.revoked = frozenset(
            name for each in orders if each.kind is Kind.REVOKE for name in each.nodes if name
        )
        self.replaceable = frozenset(name for each in orders for name in each.histories)
        signatures = b"".join(each.signature for each in self._orders)
        self.digest = hashlib.sha256(signatures).hexdigest()[:16] if orders else ""


def sample_of(members: Iterable[Member], size: int) -> tuple[str, ...]:
    """The lowest ids, so that samples taken at different times and places overlap (MinHash).

    A node names its state folder only once it has a model.
    """
    return tuple(heapq.nsmallest(size, {each.device or each.id for each in members}))


def _subject(order: Order) -> object:
    """Of the orders with one subject, only the latest can have an effect."""
    return order.kind, order.nodes, order.histories, order.cancels
