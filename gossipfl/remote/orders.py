"""Giving an order to a running fleet, and finding out who has obeyed it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any, Sequence

from gossipfl.errors import GossipError, PeerError, UsageError
from gossipfl.net import limits
from gossipfl.net.orders import sign_order
from gossipfl.net.transport import HANDSHAKE_SECONDS, Target, request
from gossipfl.observe.observed_node import ObservedNode
from gossipfl.protocol.handshake import leader
from gossipfl.protocol.messages import Command, Receipt
from gossipfl.protocol.orders import MAX_NAMED, Kind, Order, OrderBook
from gossipfl.protocol.records import Member, State
from gossipfl.remote.observer import Observer

_MAX_TRIED = 4
_MAX_AT_ONCE = limits.MAX_DIALS // 4  # each may race several addresses
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Compliance:
    """The nodes that an order is for, by name."""

    obeyed: list[str]
    pending: list[str]  # they have heard it, and will obey when they can
    not_heard: list[str]
    unable: list[str]  # to train, as they do not stay


def new_order(observer: Observer, kind: Kind, fleet: str, **fields: Any) -> Order:
    """The time only keeps apart the numbers of orders that are given on two sides of a partition."""
    return Order(max(observer.orders.last_number + 1, time.time_ns() // 10**6), kind, fleet, **fields)


def histories_of(members: Sequence[Member]) -> tuple[str, ...]:
    """Theirs, and then the latest of those that they have replaced."""
    own = sorted({name for each in members for name in each.history.ids if name}, reverse=True)
    replaced = sorted({name for each in members for name in each.history.replaces}, reverse=True)
    return tuple(dict.fromkeys([*own, *replaced]))[:MAX_NAMED]


def waiting_orders(book: OrderBook, live: Sequence[Member]) -> list[Order]:
    """The orders to train whose rounds the fleet has yet to open."""
    modelled = [each for each in live if each.layout]
    return book.waiting(leader(modelled)) if modelled else []


def cancelling(waiting: Sequence[Order]) -> tuple[int, ...]:
    """For an order that replaces the history: those name rounds of the old one."""
    return tuple(each.number for each in waiting[:MAX_NAMED])


def round_fields(book: OrderBook, live: Sequence[Member], *, fresh: bool) -> dict[str, Any]:
    """Names the round that `train` is to open, after those that wait. Raises GossipError if no node would."""
    if not any(each.standby and each.samples for each in live):
        raise GossipError("No node with data stays for another round. Start them with --stay or --watch.")
    waiting = waiting_orders(book, live)
    if fresh:
        return {"fresh": True, "histories": histories_of(live), "cancels": cancelling(waiting)}
    # No round can be named after a fresh start that waits, as only the nodes know its first weights.
    ahead = [each for each in waiting if not each.fresh]
    lineage = leader([each for each in live if each.layout]).lineage
    return {
        "start": lineage.start,
        "round": lineage.round + len(ahead) + 1,
        "cancels": cancelling([each for each in waiting if each.fresh]),
    }


async def give(observer: Observer, order: Order) -> None:
    """Returns once a node has stored it. Raises GossipError."""
    signed, reasons = sign_order(observer.signer, order), []
    live = sorted((each for each in observer.nodes() if each.live), key=lambda each: each.silent_seconds)
    members = [
        each.member for each in live if not (order.kind is Kind.REVOKE and _is_revoked(each.member, order))
    ]
    for member in members[:_MAX_TRIED]:
        try:
            async with observer.client.open(Target.of(member)) as channel:
                refusal = (await request(channel, Command(signed), Receipt, HANDSHAKE_SECONDS)).refusal
        except PeerError as error:
            reasons.append(f"{member.node} did not confirm it, and may have it: {error}.")
            continue
        if not refusal:
            observer.accept([signed])
            return
        reasons.append(f"{member.node} refused, as {refusal}.")
    raise GossipError(f"No node took the order. {' '.join(reasons) or 'No other node is running.'}")


async def follow(observer: Observer, order: Order, seconds: float) -> Compliance:
    """Tells every node that answers, and waits this long at most for them to obey."""
    turns = asyncio.Semaphore(_MAX_AT_ONCE)

    async def tell(member: Member) -> None:
        async with turns:
            with contextlib.suppress(PeerError):
                await observer.ask(Target.of(member), with_orders=member.last_order < order.number)

    async def until_obeyed() -> None:
        await asyncio.gather(*(tell(each.member) for each in observer.nodes() if each.live))
        while waiting := [
            each
            for each in _addressed(observer, order)
            if each.live and _standing(each, order) in ("pending", "not_heard")
        ]:
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.gather(observer.poll(_POLL_SECONDS), *(tell(each.member) for each in waiting))

    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(until_obeyed(), seconds)
    found: dict[str, list[str]] = {"obeyed": [], "pending": [], "not_heard": [], "unable": []}
    nodes = _addressed(observer, order)
    for node in nodes:
        found[_standing(node, order)].append(node.member.node)
    if order.kind is not Kind.REVOKE:
        found["not_heard"] += sorted(set(order.nodes) - {each.member.node for each in nodes})
    return Compliance(**found)


def require_fleet_key(observer: Observer, command: str) -> None:
    if observer.signer.device:
        raise UsageError(
            f'`{command}` needs the fleet key, and this is the device key of "{observer.signer.device}".'
        )


def _addressed(observer: Observer, order: Order) -> list[ObservedNode]:
    return [each for each in observer.nodes() if order.kind is Kind.REVOKE or order.is_for(each.member.node)]


def _is_revoked(member: Member, order: Order) -> bool:
    return member.device_key and member.node in order.nodes


def _standing(node: ObservedNode, order: Order) -> str:
    member = node.member
    if member.last_order < order.number:
        return "not_heard"
    if order.kind is Kind.TRAIN:
        later = member.lineage.start == order.start and member.lineage.round > order.round
        if order.opened(member.lineage) or later:
            return "obeyed"
        return "pending" if member.standby or member.state is State.STARTING else "unable"
    stepping = member.state is State.TRAINING and not member.held
    return "pending" if order.kind is Kind.PAUSE and stepping else "obeyed"
