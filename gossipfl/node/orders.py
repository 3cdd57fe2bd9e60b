"""The orders that this node has heard: checking them, storing them, and seeing that they are obeyed."""

from __future__ import annotations

from typing import Callable, Collection, Sequence

from gossipfl.errors import StoppedError
from gossipfl.net.orders import accept_orders, sign_order
from gossipfl.net.signing import Signer
from gossipfl.node.mailbox import Mailbox
from gossipfl.node.runtime import Runtime
from gossipfl.protocol.orders import Kind, Order, OrderBook, SignedOrder
from gossipfl.protocol.records import Member
from gossipfl.store.folder import StateFolder
from gossipfl.store.orders import StoredOrders, read_orders, write_orders


class Orders:
    """The only writer of the order book and of `orders.json`. A run reads from the book what it is to do."""

    def __init__(
        self,
        runtime: Runtime,
        mailbox: Mailbox,
        folder: StateFolder,
        signer: Signer,
        fleet: str,
        node: str,
        shut_out: Callable[[Collection[str]], object],
        on_news: Callable[[], object],
    ) -> None:
        self.book = OrderBook()
        self._runtime, self._mailbox, self._path, self._signer = runtime, mailbox, folder.orders, signer
        self._fleet, self._node, self._shut_out, self._on_news = fleet, node, shut_out, on_news
        self._newcomer = not folder.has_run
        try:
            self._stored = read_orders(self._path)
        except ValueError as error:
            self._stored = StoredOrders()
            detail = f"{self._path} is damaged ({error!s:.100}). This node learns them again from its peers."
            runtime.log.warning("orders lost", detail=detail)
        self._last_stop = self._stored.last_stop
        accept_orders(self.book, signer, fleet, self._stored.orders)  # none, if the fleet key is another now
        shut_out(self.book.revoked)
        self._store()
        if self.pause_ordered:
            runtime.log.warning(
                "paused", detail="An order from before this start holds until `gossipfl resume`."
            )

    @property
    def pause_ordered(self) -> bool:
        return self.book.pauses(self._node)

    def hear(self, orders: Sequence[SignedOrder], sender: str, *, from_member: bool) -> None:
        """A device that joins a fleet is not sent away by a `stop` from before its time."""
        earlier, self._newcomer = self._newcomer and from_member, self._newcomer and not from_member
        new, refusal = accept_orders(self.book, self._signer, self._fleet, orders)
        if refusal:
            self._refuse(sender, refusal)
        if earlier:
            self._last_stop = self.book.last_number
        self._obey(new)

    def take(self, order: SignedOrder | None, device: str) -> str:
        """For a new one, from its giver. Returns why it is refused, if it is."""
        new: list[Order] = []
        refusal = "a device key cannot give orders" if device else ""
        if order and not refusal:
            new, refusal = accept_orders(self.book, self._signer, self._fleet, [order])
            refusal = refusal or ("" if new else "it is replayed")
        if refusal:
            self._refuse(device or "A holder of the fleet key", refusal)
        self._obey(new)
        return refusal

    def tick(self, me: Member, live: Sequence[Member]) -> None:
        """Signs for our own rollback or --fresh, or peers would not take it from one device to the next."""
        unsigned = tuple(each for each in me.history.replaces if each not in self.book.replaceable)
        if unsigned and not self._signer.device and any(each.device_key for each in live):
            order = Order(self.book.last_number + 1, Kind.ROLLBACK, self._fleet, histories=unsigned)
            self.take(sign_order(self._signer, order), "")
        if self._stored != self._as_stored() or (self._stored != StoredOrders() and not self._path.exists()):
            self._store(again=True)

    def _obey(self, new: Sequence[Order]) -> None:
        if not new:
            return
        stop = self.book.stop_for(self._node)
        stop = stop if stop and stop.number > self._last_stop else None
        for order in new:
            if order.kind is Kind.REVOKE:
                self._runtime.log.warning("device revoked", order=order.number, peer=", ".join(order.nodes))
            elif order.is_for(self._node) and (order.kind is not Kind.STOP or order is stop):
                self._runtime.log.info("order obeyed", kind=order.kind.value, order=order.number)
        self._last_stop = stop.number if stop else self._last_stop
        self._shut_out(self.book.revoked)
        self._store()
        self._on_news()
        if stop:
            self._mailbox.stop(StoppedError("Stopped by an order. The same command resumes the run."))

    def _refuse(self, sender: str, reason: str) -> None:
        self._runtime.warn_once("order refused", f"{sender} sent an order, but {reason}.")

    def _as_stored(self) -> StoredOrders:
        return StoredOrders(
            orders=self.book.signed(), last_stop=self._last_stop, device_key=bool(self._signer.device)
        )

    def _store(self, *, again: bool = False) -> None:
        """On the event loop: orders are rare, and must be on disk before our row says that we have them."""
        stored = self._as_stored()
        try:
            if again or stored != self._stored:
                write_orders(self._path, stored)
            self._stored = stored
        except OSError as error:
            detail = f"Cannot write {self._path}: {error.strerror}. A restart would forget the latest orders."
            self._runtime.warn_once("orders not saved", detail)
