"""The holder of the fleet key, who gives orders to any node at hand, and checks what comes of them."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import TYPE_CHECKING, Any

from gossipfl.errors import GossipError
from gossipfl.net.orders import sign_order
from gossipfl.protocol import messages
from gossipfl.protocol.orders import Kind, Order, OrderBook
from gossipfl.remote.orders import cancelling, histories_of, round_fields, waiting_orders
from gossipfl.store.orders import read_orders
from testbed.virtual_node import FLEET_SIGNER

if TYPE_CHECKING:
    from testbed.simulator.months.invariants import Invariants
    from testbed.simulator.process import Process

_ONCE = "each order is obeyed once"


class _Reply:
    """The operator's end of a conversation."""

    device = ""
    bytes_sent = 0

    async def send(self, data: bytes) -> None:
        self.refusal = messages.expect(messages.Receipt, data).refusal


def _book_of(process: Process) -> OrderBook:
    book = OrderBook()
    book.add((each, each.read()) for each in read_orders(process.folder.orders).orders)
    return book


class Operator:
    def __init__(self, invariants: Invariants) -> None:
        self._invariants = invariants
        self._given: list[Order] = []
        self._obeyed: Counter[tuple[str, int]] = Counter()
        self._number, self._any_wiped = 0, False

    async def give(self, process: Process, what: str, other: str) -> None:
        kind, _, variant = what.partition(" ")
        fields: dict[str, Any] = {"nodes": (other,)} if variant == "one" else {}
        with contextlib.suppress(GossipError):  # no node stays
            if kind == "train":
                fields = {
                    "epochs": 1.0,
                    **round_fields(
                        _book_of(process), [process.me, *process.fleet.live()], fresh=variant == "fresh"
                    ),
                }
            if variant == "fresh":
                self._invariants.ordered(set(), ())
            signed = self._signed(process, Kind(kind), **fields)
            refusal = await self._send(process, messages.Command(signed))
            self._invariants.require(_ONCE, not refusal, f"{process.node} refused: {refusal}")

    async def roll_back(self, process: Process, sha256: str) -> str:
        """A fleet on one key is rolled back as by a laptop that gives no order with it."""
        if not process.signer.device:
            return await process.host.run.roll_back_to(sha256)
        live = [process.me, *process.fleet.live()]
        cancels = cancelling(waiting_orders(_book_of(process), live))
        return await self._send(
            process,
            messages.Rollback(
                sha256, self._signed(process, Kind.ROLLBACK, histories=histories_of(live), cancels=cancels)
            ),
        )

    def wiped(self, host: str) -> None:
        self._any_wiped = True
        self._obeyed = Counter({key: count for key, count in self._obeyed.items() if key[0] != host})

    def logged(self, process: Process, event: str, fields: dict[str, Any]) -> None:
        self._invariants.require(
            "no honest node is refused", event != "order refused", f"{process.node}: {fields}"
        )
        if event == "order obeyed":
            self._obeyed[process.node, fields["order"]] += 1
            self._invariants.require(
                _ONCE, self._obeyed[process.node, fields["order"]] == 1, f"{process.node} {fields}"
            )

    def ended(self, processes: list[Process]) -> None:
        """An order may be lost with the only disk that held it."""
        books = {
            each.node: {one.read().number for one in read_orders(each.folder.orders).orders}
            for each in processes
        }
        due = set().union(*books.values()) if self._any_wiped else {each.number for each in self._given}
        self._invariants.require(
            _ONCE, all(due <= book for book in books.values()), f"{due} were given: {books}"
        )

    def _signed(self, process: Process, kind: Kind, **fields: Any) -> Any:
        self._number = max(self._number, process.me.last_order) + 1000
        self._given.append(Order(self._number, kind, process.options.name, **fields))
        return sign_order(FLEET_SIGNER, self._given[-1])

    async def _send(self, process: Process, message: messages.Message) -> str:
        reply = _Reply()
        await process.host.handle(reply, messages.pack(message))
        return reply.refusal
