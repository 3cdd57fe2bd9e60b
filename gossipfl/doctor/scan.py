"""A short scan of the network, which joins no fleet."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime

import aiohttp

from gossipfl.errors import PeerError
from gossipfl.net import interfaces, limits
from gossipfl.net.channel import TrafficMeter
from gossipfl.net.client import Client
from gossipfl.net.identity import Identity
from gossipfl.net.mdns import Mdns
from gossipfl.net.transport import HANDSHAKE_SECONDS, Endpoint, RefusedError, Target
from gossipfl.node.sockets import network_config, new_identity
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.records import Member
from gossipfl.remote.queries import round_trip
from gossipfl.store.keys import AnyKey

_LISTEN_SECONDS = 3.0  # a node may hold an answer back for over a second
_MAX_ASKED = 16


@dataclass
class NetworkScan:
    """Which nodes were discovered, which answered, and how far their clocks are from ours."""

    discovered: dict[str, Target] = field(default_factory=dict)  # by mDNS, with our key and name
    answered: dict[Target, Member] = field(default_factory=dict)
    unreachable: dict[Target, str] = field(default_factory=dict)  # and why
    incompatible: dict[str, None] = field(default_factory=dict)  # why each cannot be in our fleet
    clock_offsets: list[float] = field(default_factory=list)

    def on_discovered(self, target: Target) -> None:
        self.discovered[target.id] = target

    def on_incompatible(self, detail: str) -> None:
        if len(self.incompatible) < limits.MAX_INCOMPATIBLE_PEERS:
            self.incompatible.setdefault(detail)


async def scan_network(options: NodeOptions, key: AnyKey) -> NetworkScan:
    identity, scan = new_identity(options, key), NetworkScan()
    addresses = network_config(options).multicast_on(interfaces.addresses(options.interface))
    if addresses and not options.no_mdns:
        with contextlib.suppress(OSError, RuntimeError):  # the check of multicast gives the reason
            mdns = Mdns(identity, addresses, scan.on_discovered, scan.on_incompatible)
            try:
                await asyncio.sleep(_LISTEN_SECONDS)
            finally:
                await mdns.close()
    named = [Target("", (endpoint,)) for endpoint in options.peer]
    client = Client(identity, TrafficMeter(), HANDSHAKE_SECONDS)
    try:
        targets = [*named[:_MAX_ASKED], *list(scan.discovered.values())[:_MAX_ASKED]]
        await asyncio.gather(*(_ask(client, target, scan) for target in targets))
    finally:
        await client.close()
    nodes = {member.id: target.endpoints[0] for target, member in scan.answered.items()}
    offsets = await asyncio.gather(*(_clock_offset(identity, endpoint) for endpoint in nodes.values()))
    scan.clock_offsets = [offset for offset in offsets if offset is not None]
    return scan


async def _ask(client: Client, target: Target, scan: NetworkScan) -> None:
    try:
        scan.answered[target], _ = await round_trip(client, target)
    except RefusedError as error:
        scan.on_incompatible(str(error))
    except PeerError as error:
        scan.unreachable[target] = str(error)


async def _clock_offset(identity: Identity, endpoint: Endpoint) -> float | None:
    """The protocol knows no wall clock, but every HTTP answer carries a date."""
    connector = aiohttp.TCPConnector(ssl=identity.credentials.client)
    timeout = aiohttp.ClientTimeout(HANDSHAKE_SECONDS)
    try:
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            answer = await session.head(f"https://{endpoint}/", allow_redirects=False)
            return parsedate_to_datetime(answer.headers["Date"]).timestamp() - time.time()
    except (aiohttp.ClientError, asyncio.TimeoutError, OSError, KeyError, TypeError, ValueError):
        return None
