"""Serverless training for the machines on a LAN. These names are the whole public interface."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gossipfl.errors import GossipError, UsageError

if TYPE_CHECKING:
    from gossipfl.node.join import Node, join

__all__ = ["GossipError", "Node", "UsageError", "join"]


def __getattr__(name: str) -> Any:
    # The network stack takes a while to import, and commands such as `gossipfl key` need none of it.
    if name in ("Node", "join"):
        from gossipfl.node import join as module

        return getattr(module, name)
    raise AttributeError(f"module 'gossipfl' has no attribute {name!r}")
