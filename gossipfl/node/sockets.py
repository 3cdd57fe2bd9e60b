"""A host's place on the real network: its identity, its sockets, TLS and mDNS."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import secrets
import socket
from typing import Collection

from gossipfl.errors import UsageError
from gossipfl.net import limits, tls
from gossipfl.net.advertiser import Advertiser, NetworkConfig
from gossipfl.net.channel import TrafficMeter
from gossipfl.net.client import Client
from gossipfl.net.identity import Identity
from gossipfl.net.server import Server
from gossipfl.net.transport import Handler
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.members.gossip import Gossip
from gossipfl.node.runtime import Runtime
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.records import id_suffix
from gossipfl.store.keys import AnyKey

ADDRESS_CHECK_SECONDS = 3.0
_ANNOUNCE_SECONDS = 6.0  # on average, between announcements from any of the nodes that know each other


def new_identity(options: NodeOptions, key: AnyKey) -> Identity:
    """Each process start has a new id, so cloned SD cards and restarts never pass for one another."""
    credentials = tls.credentials(key)
    device = credentials.signer.device
    process = secrets.token_hex(4 if device else 8) + id_suffix(device)
    return Identity(process, device or options.node or socket.gethostname(), options.name, credentials)


def network_config(options: NodeOptions) -> NetworkConfig:
    return NetworkConfig(options.interface, options.port, mdns=not options.no_mdns)


class Sockets:
    """The `Network` of a real host. It follows the machine's addresses as they change."""

    def __init__(self, options: NodeOptions, key: AnyKey, runtime: Runtime) -> None:
        self._identity = identity = new_identity(options, key)
        self.id, self.node, self.signer = identity.id, identity.node, identity.credentials.signer
        self._server: Server | None = None
        self._revoked: Collection[str] = ()
        self.addresses: tuple[str, ...] = ()
        self.port = 0
        self._meter = TrafficMeter(options.max_bandwidth)
        self.transport = Client(identity, self._meter, options.timeout)
        self._options = options
        self._runtime = runtime
        self._opened = contextlib.AsyncExitStack()
        self._incompatible: set[str] = set()
        self._known_addresses: dict[str, tuple[str, ...]] = {}  # of each node, at the last check

    @property
    def bytes_sent(self) -> int:
        return self._meter.bytes_sent

    async def start(self, handle: Handler, fleet: Fleet, gossip: Gossip) -> None:
        identity, options, runtime, warn = self._identity, self._options, self._runtime, self._warn_of_peer
        server = Server(identity, self._meter, options.timeout, handle, self.transport.remember, warn)
        self._server = server
        server.shut_out(self._revoked)
        advertiser = Advertiser(
            identity, network_config(options), server.listener, runtime.log, gossip.hint, warn
        )
        self._opened.push_async_callback(advertiser.close)
        self._opened.push_async_callback(server.close)

        async def follow_addresses() -> None:
            self._abort_at_old_addresses(server, fleet)
            await asyncio.sleep(ADDRESS_CHECK_SECONDS)
            try:
                if await self._listen(advertiser, fleet):
                    runtime.log.info("address changed", address=self.addresses)
                    gossip.announce()
                # The first announcement is lost if the cable or the switch comes up after the node.
                elif (
                    runtime.rng.random() * (1 + len(fleet.live())) < ADDRESS_CHECK_SECONDS / _ANNOUNCE_SECONDS
                ):
                    await advertiser.announce_again()
            except UsageError as error:
                runtime.warn_once("cannot listen", str(error))
            except OSError as error:
                advice = " Raise `ulimit -n`, or close files." if error.errno == errno.EMFILE else ""
                runtime.warn_once("network unusable", f"{error.strerror}. Training goes on.{advice}")

        await self._listen(advertiser, fleet)
        runtime.log.info(
            "node up", node=self.node, fleet=options.name, address=self.addresses, port=self.port
        )
        runtime.repeat(follow_addresses)

    def shut_out(self, revoked: Collection[str]) -> None:
        self._revoked = revoked
        self.transport.shut_out(revoked)
        if self._server:
            self._server.shut_out(revoked)

    async def close(self) -> None:
        await self._opened.aclose()
        await self._runtime.close()  # for what peers and mDNS have set off meanwhile
        await self.transport.close()

    async def _listen(self, advertiser: Advertiser, fleet: Fleet) -> bool:
        """Returns whether our addresses have changed."""
        changed = await advertiser.refresh()
        self.addresses, self.port = advertiser.addresses, advertiser.port
        self.transport.set_own_port(self.port)
        fleet.refresh()
        return changed

    def _abort_at_old_addresses(self, server: Server, fleet: Fleet) -> None:
        before = self._known_addresses
        now = self._known_addresses = {each.id: each.addresses for each in (fleet.me, *fleet.everyone())}
        gone = {address for key in now for address in before.get(key, ()) if address not in now[key]}
        self.transport.abort_connections(gone)
        server.abort_connections(gone)

    def _warn_of_peer(self, detail: str) -> None:
        if len(self._incompatible) < limits.MAX_INCOMPATIBLE_PEERS:  # or they would crowd out other warnings
            self._incompatible.add(detail)
            self._runtime.warn_once("peer refused", detail)
