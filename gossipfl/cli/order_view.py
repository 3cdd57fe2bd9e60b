"""Giving an order from the command line, and listing who has obeyed it."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any, Iterable

import click

from gossipfl.cli.printing import say, warn
from gossipfl.errors import UsageError
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.orders import MAX_EPOCHS, MAX_NAMED, MAX_RATE, Kind, Order, sample_of
from gossipfl.protocol.records import Member
from gossipfl.remote import orders
from gossipfl.remote.observer import PATIENT_SECONDS, Observer, no_answer, observe

_LINES = {
    "obeyed": "Obeyed     {}",
    "pending": "Pending    {}: heard, and obeys after the present step, round or pause",
    "not_heard": "Not heard  {}",
    "unable": "Unable     {}: started without --stay or --watch",
}


def show_order(
    options: NodeOptions, command: str, fields: dict[str, Any], wait: float, *, as_json: bool
) -> None:
    kind = Kind(command)
    for flag, value, limit in (
        ("--epochs", fields.get("epochs", 0), MAX_EPOCHS),
        ("--lr", fields.get("lr", 0), MAX_RATE),
        ("The count of --node", len(fields.get("nodes", ())), MAX_NAMED),
    ):
        if value > limit:
            raise UsageError(f"{flag} must be at most {limit:,.0f}, not {value:g}.")

    async def carry_out(observer: Observer) -> tuple[Order, orders.Compliance]:
        orders.require_fleet_key(observer, command)
        found = await observer.poll(PATIENT_SECONDS)
        if not found.answered:
            raise no_answer(options, found)
        live = [each.member for each in found.nodes if each.live]
        known = [each.member for each in found.nodes]
        more: dict[str, Any] = {"witnesses": sample_of(known, MAX_NAMED)} if kind is Kind.STOP else {}
        if kind is Kind.TRAIN:
            more = orders.round_fields(observer.orders, live, fresh=fields["fresh"])
        waiting = orders.waiting_orders(observer.orders, live)
        order = orders.new_order(observer, kind, options.name, **{**fields, **more})
        warn(_doubts(order, known))
        await orders.give(observer, order)
        warn_of_cancelled(each for each in waiting if each.number in order.cancels)
        warn(observer.revocations.problems)
        return order, await orders.follow(observer, order, wait)

    order, compliance = observe(options, carry_out)
    if as_json:
        about = {"order": order.number, "kind": command, "nodes": order.nodes, "cancels": order.cancels}
        click.echo(json.dumps({**about, **asdict(compliance)}, indent=2))
        return
    say(f"Order      {' '.join([command, *order.nodes])} (number {order.number})")
    for standing, names in asdict(compliance).items():
        if names:
            say(_LINES[standing].format(", ".join(names)))
    say("Note       Devices that are off hear it from the first peer that they meet.")


def warn_of_cancelled(cancelled: Iterable[Order]) -> None:
    for order in cancelled:
        flags = [
            f"--{name} {value:g}" for name, value in (("epochs", order.epochs), ("lr", order.lr)) if value
        ]
        command = " ".join(["train", *flags, *["--fresh"] * order.fresh])
        warn([f"This cancels `{command}` (order {order.number}), whose round had not opened."])


def _doubts(order: Order, known: list[Member]) -> list[str]:
    doubts = [
        f'The fleet has not seen a node "{name}" lately. The order holds if there is one: check the spelling.'
        for name in order.nodes
        if all(each.node != name for each in known)
    ]
    if order.kind is Kind.REVOKE and any(each.node in order.nodes and not each.device_key for each in known):
        doubts.append(
            f"{order.nodes[0]} holds the fleet key, which cannot be revoked. Replace that key everywhere."
        )
    return doubts
