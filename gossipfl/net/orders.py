"""Signing orders, and checking those that arrive."""

from __future__ import annotations

import contextlib
from typing import Iterable

from gossipfl.net.signing import Signer
from gossipfl.protocol import wire
from gossipfl.protocol.orders import Order, OrderBook, SignedOrder

_PURPOSE = "order"


def sign_order(signer: Signer, order: Order) -> SignedOrder:
    data = wire.encode(order)
    return SignedOrder(data, signer.sign(_PURPOSE, data))


def verified(signer: Signer, orders: Iterable[SignedOrder]) -> dict[SignedOrder, Order]:
    """Those that this key's fleets have signed. For a file, which may hold another key's too."""
    found = {}
    for signed in orders:
        if signer.is_signed(_PURPOSE, signed.data, signed.signature):
            with contextlib.suppress(ValueError):
                found[signed] = signed.read()
    return found


def accept_orders(
    book: OrderBook, signer: Signer, fleet: str, orders: Iterable[SignedOrder]
) -> tuple[list[Order], str]:
    """Adds them to the book. Returns those that are new, and why one was refused, if any was."""
    checked, refusal = [], ""
    for signed in (each for each in orders if each not in book):
        if not signer.is_signed(_PURPOSE, signed.data, signed.signature):
            refusal = "the fleet key has not signed it"
            break  # each check costs us more than it cost the forger
        try:
            order = signed.read()
        except ValueError:
            refusal = "it needs a newer gossipfl"
            continue
        if order.fleet == fleet:
            checked.append((signed, order))
        else:
            refusal = "it is replayed from a fleet of another name"
    return book.add(checked) if checked else [], refusal
