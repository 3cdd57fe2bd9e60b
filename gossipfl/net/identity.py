"""Who this process is on the network, and the messages for a peer that is incompatible with it."""

from __future__ import annotations

from dataclasses import dataclass

from gossipfl.net.tls import Credentials
from gossipfl.protocol.messages import VERSION

REVOKED = "its key has been revoked"


@dataclass(frozen=True)
class Identity:
    """This process's id, its node and fleet names, and its TLS credentials."""

    id: str
    node: str
    fleet: str
    credentials: Credentials


def key_mismatch_message(who: str) -> str:
    return (
        f"{who} holds another key, so the two cannot train together. "
        "Run `gossipfl key` on one device and set GOSSIPFL_KEY to its output on the others."
    )


def version_mismatch_message(who: str, version: str) -> str:
    return (
        f"{who} speaks protocol version {version:.8} and this node version {VERSION}. "
        "Install the same gossipfl on both."
    )
