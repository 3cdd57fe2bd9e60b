"""Looking at a fleet without joining it. An observer sends and announces no row, so it never counts."""

from __future__ import annotations

import asyncio
import math
import random
import secrets
from dataclasses import dataclass
from typing import Awaitable, Callable, Iterable, TypeVar

from gossipfl.errors import GossipError, PeerError
from gossipfl.net import interfaces, limits, tls
from gossipfl.net.advertiser import NetworkConfig
from gossipfl.net.channel import TrafficMeter
from gossipfl.net.client import Client
from gossipfl.net.gate import Gate, GuardedTransport
from gossipfl.net.identity import Identity
from gossipfl.net.loop_thread import run_in_thread
from gossipfl.net.mdns import Mdns
from gossipfl.net.one_shot import OneShotQuery
from gossipfl.net.orders import accept_orders
from gossipfl.net.transport import RefusedError, Target, Transport
from gossipfl.observe.observed_node import DEAD, ObservedNode, by_device
from gossipfl.options.definitions import NodeOptions
from gossipfl.options.resolving import fleet_key
from gossipfl.protocol.members import FORGET_SECONDS, dead_after
from gossipfl.protocol.messages import MAX_MEMBERS, Sighting, Sync
from gossipfl.protocol.orders import OrderBook, SignedOrder
from gossipfl.protocol.records import Member, State
from gossipfl.remote import queries
from gossipfl.remote.queries import FleetModel
from gossipfl.remote.revocations import Revocations

T = TypeVar("T")

SEARCH_SECONDS = 1.0  # for the first answer; with the program's start, a command takes under 2 s
PATIENT_SECONDS = 4.0  # for a caller that would rather wait than fail
_HINT_SECONDS = 3.0  # for a node that mDNS has just named: it is there, if slow
_LINGER_SECONDS = 0.2  # after the first answer, for fresher rows from the others
_ROUND_SECONDS = 0.3  # without an answer, before more nodes are asked
_TICK_SECONDS = 0.01
_MAX_QUERIES = 8
_MAX_HINTS = 64


@dataclass(frozen=True)
class FleetStatus:
    """The fleet's nodes, as one poll found them."""

    nodes: list[ObservedNode]
    problems: list[str]  # why nodes that were found could not be asked
    answered: bool = True  # if not, the rows are those of an earlier poll, aged


def observe(options: NodeOptions, work: Callable[[Observer], Awaitable[T]]) -> T:
    """Runs `work` with an open observer, on an event loop of its own."""
    observer = Observer(options)

    async def run() -> T:
        async with observer:
            return await work(observer)

    return run_in_thread(run())


def no_answer(options: NodeOptions, found: FleetStatus) -> GossipError:
    advice = " ".join(found.problems) or "If one is running, multicast may be blocked: add --peer HOST."
    return GossipError(f'No node of the fleet "{options.name}" answered. {advice}')


class MemberCache:
    """The newest row of each member. Rows age with time, so a silent node is reported dead."""

    def __init__(self) -> None:
        self._rows: dict[str, tuple[Member, float]] = {}  # and when each was written

    def update(self, sightings: Iterable[Sighting], now: float) -> None:
        for sighting in sightings:
            member, known = sighting.member, self._rows.get(sighting.member.id)
            if member.counter > known[0].counter if known else len(self._rows) <= MAX_MEMBERS:
                self._rows[member.id] = (member, now - sighting.age)

    def current(self, now: float) -> list[ObservedNode]:
        """One row per device: a restarted node hides the rows of its earlier processes."""
        self._rows = {key: row for key, row in self._rows.items() if now - row[1] <= FORGET_SECONDS}
        limit = dead_after(len(self._rows))
        rows = []
        for member, written in sorted(self._rows.values(), key=lambda row: row[1]):
            dead = now - written > limit and member.state is not State.LEFT
            rows.append(ObservedNode(member, DEAD if dead else member.state.value, now - written))
        found = [
            row
            for device in by_device(rows)
            for at, row in enumerate(device, 1)
            if all(row.live and not row.listens_like(later) for later in device[at:])
        ]
        return sorted(found, key=lambda node: (node.member.node, node.member.id))


class Observer:
    """Discovers a fleet's nodes and queries them. Use it in `async with`, and `poll` as often as needed."""

    client: Transport

    def __init__(self, options: NodeOptions) -> None:
        """Raises UsageError if there is no key."""
        interfaces.check_interfaces(options.interface)
        self._options = options
        key, _ = fleet_key(options, make=False)
        self._identity = Identity(secrets.token_hex(8), "observer", options.name, tls.credentials(key))
        self.signer, self.orders = self._identity.credentials.signer, OrderBook()
        self.revocations = Revocations(key, options.project / options.name)
        accept_orders(self.orders, self.signer, options.name, self.revocations.known)
        self._members = MemberCache()
        self._named = {Target("", (endpoint,)): "" for endpoint in options.peer}  # and who was found there
        self._hints: dict[str, Target] = {}  # the next to try first
        self._queries: dict[Target, asyncio.Future[None]] = {}
        self._failures: dict[Target, str] = {}
        self._incompatible: dict[str, None] = {}
        self._addresses: tuple[str, ...] = ()
        self._mdns: Mdns | None = None
        self._one_shot = OneShotQuery(self._identity, self._hint)
        self._answered_at = self._hinted_at = self._discovering_since = -math.inf

    async def __aenter__(self) -> Observer:
        self._now = asyncio.get_running_loop().time
        self._sockets = Client(self._identity, TrafficMeter(), self._options.timeout)
        self._sockets.shut_out(self.orders.revoked)
        gate = Gate(self.signer, self.orders, self._now, lambda: Member("", ""), self._note_incompatible)
        self.client = GuardedTransport(self._sockets, gate)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stop_discovery()
        while self._queries:  # before Python 3.12, wait_for can swallow a cancellation
            for task in self._queries.values():
                task.cancel()
            await asyncio.wait(self._queries.values(), timeout=0.1)
        await self._sockets.close()

    async def poll(self, seconds: float = SEARCH_SECONDS) -> FleetStatus:
        """Asks a few nodes, each of which knows the whole fleet. Waits about `seconds` if none answers."""
        began, asked_at, first = self._now(), -math.inf, self._answered_at < 0
        await self._follow_addresses()
        while self._answered_at < began:
            now = self._now()
            if now - asked_at >= _ROUND_SECONDS and asked_at < began + seconds:
                asked_at = now
                self._query_some()
            deadline = began + seconds
            if self._queries and self._hinted_at >= began:
                deadline = max(deadline, min(self._hinted_at, deadline) + _HINT_SECONDS)
            if now >= deadline or not (self._addresses or self._queries):
                break
            await asyncio.sleep(_TICK_SECONDS)
        answered = self._answered_at >= began
        if answered and first and self._addresses:
            await asyncio.sleep(_LINGER_SECONDS)
        elif answered and self._queries:
            await asyncio.wait(self._queries.values(), timeout=_LINGER_SECONDS)
        return FleetStatus(self.nodes(), self._problems(answered), answered)

    def nodes(self) -> list[ObservedNode]:
        """As last heard of, but for devices that are revoked."""
        found, revoked = self._members.current(self._now()), self.orders.revoked
        return [each for each in found if not (each.member.device_key and each.member.node in revoked)]

    def accept(self, orders: Iterable[SignedOrder]) -> None:
        new, _ = accept_orders(self.orders, self.signer, self._options.name, orders)
        if new:
            self._sockets.shut_out(self.orders.revoked)
            self.revocations.keep(self.orders.signed())

    async def ask(self, target: Target, *, with_orders: bool = False) -> Member:
        """Takes in one node's table and orders, perhaps giving it ours. Raises PeerError."""
        ours = Sync(order_digest=self.orders.digest, orders=self.orders.signed() if with_orders else ())
        async with self.client.open(target) as channel:
            sync = await queries.request_sync(channel, ours)
        self.accept(sync.orders)
        self._members.update(sync.sightings, self._now())
        return sync.sightings[0].member

    async def fetch_model(self) -> FleetModel:
        """Raises GossipError."""
        found = await self.poll(PATIENT_SECONDS)
        if not found.answered:
            raise no_answer(self._options, found)
        live = [node.member for node in found.nodes if node.live]
        return await queries.fetch_model(self.client, live)

    def _problems(self, answered: bool) -> list[str]:
        failures = [text for target, text in self._failures.items() if not (answered and target.id)]
        silent = [each for each in self._queries if not (answered or each in self._failures)]
        late = [f"{target.endpoints[0]} did not answer in time." for target in silent if target.endpoints]
        unanswered = [*failures, *late][:_MAX_QUERIES]
        return list(dict.fromkeys([*self._incompatible, *unanswered, *self.revocations.problems]))

    def _query_some(self) -> None:
        """The stalest live node may lie beyond a partition, and a dead one may have come back."""
        now = self._now()
        nodes = self.nodes()
        live = sorted((node for node in nodes if node.live), key=lambda node: node.silent_seconds)
        dead = [node for node in nodes if node.state == DEAD]
        live_ids, known = {node.member.id for node in live}, {node.member.id for node in nodes}
        for target, found in self._named.items():
            if found not in live_ids:
                self._start_query(target)
        chosen = [*live[:1], *live[-1:], *(random.choice(group) for group in (live, dead) if group)]
        self._hints = {peer: target for peer, target in self._hints.items() if peer not in known}
        for target in [*(Target.of(node.member) for node in chosen), *list(self._hints.values())[:2]]:
            if sum(bool(each.id) for each in self._queries) < _MAX_QUERIES or target.id in live_ids:
                self._start_query(target)
        if now - self._discovering_since < SEARCH_SECONDS:  # after that, the browser has heard of them all
            self._one_shot.ask()

    def _hint(self, target: Target) -> None:
        if self._hints.get(target.id) == target:
            return
        self._hinted_at = self._now()
        self._hints[target.id] = target
        if len(self._hints) > _MAX_HINTS:
            del self._hints[next(iter(self._hints))]
        if len(self._queries) < _MAX_QUERIES + len(self._named):
            self._start_query(target)

    def _start_query(self, target: Target) -> None:
        if target not in self._queries:
            task = self._queries[target] = asyncio.ensure_future(self._query(target))
            task.add_done_callback(lambda _: self._queries.pop(target))

    async def _query(self, target: Target) -> None:
        if target.id in self._hints:
            self._hints[target.id] = self._hints.pop(target.id)
        try:
            member = await self.ask(target)
        except RefusedError as error:
            self._note_incompatible(str(error))
        except PeerError as error:
            if len(self._failures) < _MAX_HINTS or target in self._failures:
                self._failures[target] = f"{str(error)[:1].upper()}{str(error)[1:]}."
        else:
            self._answered_at = self._now()
            self._failures = {each: text for each, text in self._failures.items() if not each.id}
            self._failures.pop(target, None)
            if not target.id:
                self._named[target] = member.id
                self.client.remember(self._named[target], target.endpoints[0])

    def _note_incompatible(self, detail: str) -> None:
        if len(self._incompatible) < limits.MAX_INCOMPATIBLE_PEERS:
            self._incompatible.setdefault(detail)

    async def _follow_addresses(self) -> None:
        config = NetworkConfig(self._options.interface, None, mdns=not self._options.no_mdns)
        ours = config.multicast_on(interfaces.addresses(config.interfaces)) if config.mdns else ()
        if ours == self._addresses and not (self._mdns and self._mdns.overfull):
            return
        await self._stop_discovery()
        self._addresses, self._discovering_since = ours, self._now()
        await self._one_shot.open(ours)
        try:
            self._mdns = Mdns(self._identity, ours, self._hint, self._note_incompatible) if ours else None
        except (OSError, RuntimeError) as error:
            self._note_incompatible(f"Discovery cannot start ({error}).")

    async def _stop_discovery(self) -> None:
        self._one_shot.close()
        mdns, self._mdns = self._mdns, None
        if mdns:
            await mdns.close()
