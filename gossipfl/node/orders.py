"""The orders that this node has heard: checking them, storing them, and seeing that they are obeyed."""

from __future__ import annotations

from typing import Callable, Collection, Sequence

from gossipfl.errors import StoppedError
from gossipfl.net.orders import accept_orders, sign_order, verified
from gossipfl.net.signing import Signer
from gossipfl.node.mailbox import Mailbox
from gossipfl.node.runtime import Runtime
from gossipfl.protocol.orders import MAX_NAMED, MAX_ORDERS, Kind, Order, OrderBook, SignedOrder, sample_of
from gossipfl.protocol.records import Member
from gossipfl.store.folder import StateFolder
from gossipfl.store.orders import StoredOrders, read_orders, write_orders

_SAMPLED_PEERS = 8  # more would cost a write for each that comes or goes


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
        process: str,
        shut_out: Callable[[Collection[str]], object],
        on_news: Callable[[], object],
    ) -> None:
        self.book = OrderBook()
        self._runtime, self._mailbox, self._path, self._signer = runtime, mailbox, folder.orders, signer
        self._fleet, self._node, self._shut_out, self._on_news = fleet, node, shut_out, on_news
        self._folder, self._process = folder, process
        try:
            self._stored = read_orders(self._path)
        except ValueError as error:
            self._stored = StoredOrders()
            detail = f"{self._path} is damaged ({error!s:.100}). This node learns them again from its peers."
            runtime.log.warning("orders lost", detail=detail)
        stored = (*self._stored.foreign, *self._stored.orders)
        ours = {signed: order for signed, order in verified(signer, stored).items() if order.fleet == fleet}
        self.book.add(ours.items())
        self._foreign = tuple(each for each in stored if each not in ours)[:MAX_ORDERS]
        self._met = self._stored.met
        shut_out(self.book.revoked)
        self._store()
        if self.pause_ordered:
            runtime.log.warning(
                "paused", detail="An order from before this start holds until `gossipfl resume`."
            )

    @property
    def pause_ordered(self) -> bool:
        return self.book.pauses(self._node)

    def hear(self, orders: Sequence[SignedOrder], sender: str) -> None:
        new, refusal = accept_orders(self.book, self._signer, self._fleet, orders)
        if refusal:
            self._refuse(sender, refusal)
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
        # A peer with orders that we have yet to hear may have been met only after a `stop`.
        peers = (each for each in live if each.last_order <= self.book.last_number)
        new = (each for each in sample_of(peers, _SAMPLED_PEERS) if each not in self._met)
        self._met = (*new, *self._met)[:MAX_NAMED]
        if self._stored != self._as_stored() or (self._stored != StoredOrders() and not self._path.exists()):
            self._store(again=True)

    def _obey(self, new: Sequence[Order]) -> None:
        if not new:
            return
        stop = self.book.stop_for(self._node)
        stop = stop if stop and stop in new and self._was_member_at(stop) else None
        for order in new:
            if order.kind is Kind.REVOKE:
                self._runtime.log.warning("device revoked", order=order.number, peer=", ".join(order.nodes))
            elif order.kind is Kind.STOP and order is not stop:
                continue
            elif order.is_for(self._node) and order.number not in self.book.cancelled:
                self._runtime.log.info("order obeyed", kind=order.kind.value, order=order.number)
            for number in order.cancels:
                detail = f"Order {order.number} came before its round had opened."
                self._runtime.log.warning(
                    "order cancelled", kind=Kind.TRAIN.value, order=number, detail=detail
                )
        self._shut_out(self.book.revoked)
        self._store()
        self._on_news()
        if stop:
            self._mailbox.stop(StoppedError("Stopped by an order. The same command resumes the run."))

    def _was_member_at(self, stop: Order) -> bool:
        """Boards have no clock, so whom we have met tells whether it is from before our time."""
        return not {self._process, self._folder.data_id, *self._met}.isdisjoint(stop.witnesses)

    def _refuse(self, sender: str, reason: str) -> None:
        self._runtime.warn_once("order refused", f"{sender} sent an order, but {reason}.")

    def _as_stored(self) -> StoredOrders:
        return StoredOrders(
            orders=self.book.signed(),
            foreign=self._foreign,
            met=self._met,
            device_key=bool(self._signer.device),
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
            if stored.orders:
                self._runtime.warn_once("orders not saved", detail)
