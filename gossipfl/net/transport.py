"""What a node needs from a network. Every failure is a PeerError."""

from __future__ import annotations

from dataclasses import dataclass
from typing import AsyncContextManager, Awaitable, Callable, NamedTuple, Protocol

from gossipfl.errors import PeerError
from gossipfl.protocol import messages
from gossipfl.protocol.messages import M, Message
from gossipfl.protocol.records import Member

DEFAULT_PORT = 7470
HANDSHAKE_SECONDS = 4.0  # to connect, and for an answer that needs no work


class RefusedError(PeerError):
    """The peer is reachable but cannot be in our fleet. Its user must act, so the reason is shown."""


class Endpoint(NamedTuple):
    """A host name or IP address, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Target:
    """A node to dial, with every endpoint at which it may answer."""

    id: str  # empty for whichever node answers there
    endpoints: tuple[Endpoint, ...]

    @classmethod
    def of(cls, member: Member) -> Target:
        return cls(member.id, tuple(Endpoint(address, member.port) for address in member.addresses))


class Channel(Protocol):
    """Ordered messages in both directions at once."""

    @property
    def bytes_sent(self) -> int: ...

    @property
    def device(self) -> str:
        """The name in the peer's device key. Empty if it holds the fleet key."""

    async def send(self, data: bytes) -> None: ...

    async def receive(self, limit: int, timeout: float | None = None) -> bytes:
        """The next message, of at most `limit` bytes. `timeout` replaces the usual wait for its start."""

    def abort(self, reason: str) -> None:
        """Fails every pending and later call."""


async def request(channel: Channel, message: Message, reply: type[M], timeout: float) -> M:
    """For a reply that needs no work, and so is due within HANDSHAKE_SECONDS at most."""
    await channel.send(messages.pack(message))
    data = await channel.receive(messages.MAX_MESSAGE_BYTES, min(HANDSHAKE_SECONDS, timeout))
    return messages.expect(reply, data)


# Carries on a conversation that a peer opened with the given message.
Handler = Callable[[Channel, bytes], Awaitable[None]]


class Transport(Protocol):
    """Opens channels to peers: over sockets, or in memory in the simulator."""

    def open(self, target: Target) -> AsyncContextManager[Channel]:
        """A channel for one conversation. It may be reused if the block ends without an error."""

    async def look_up(self, endpoint: Endpoint) -> list[Endpoint]:
        """The addresses that a host name stands for now: at least one. It may take minutes to fail."""

    def remember(self, peer: str, endpoint: Endpoint) -> None:
        """Notes an address at which the peer is known to answer, whatever it advertises."""
