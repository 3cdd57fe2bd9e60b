"""Serverless training for the machines on a LAN. These names are the whole public interface."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from gossipfl.errors import GossipError, UsageError

if TYPE_CHECKING:
    from gossipfl.api.join import Node, join, lightning_callback, transformers_callback
    from gossipfl.api.verify import verify_model_sync
    from gossipfl.observe.crashes import enable_crash_dumps
    from gossipfl.observe.logs import set_log_level
    from gossipfl.weights.comparison import Comparison

__all__ = [
    "Comparison",
    "GossipError",
    "Node",
    "UsageError",
    "enable_crash_dumps",
    "join",
    "lightning_callback",
    "set_log_level",
    "transformers_callback",
    "verify_model_sync",
]

# The network stack takes a while to import, and commands such as `gossipfl key` need none of it.
_HOMES = {
    "Comparison": "weights.comparison",
    "Node": "api.join",
    "enable_crash_dumps": "observe.crashes",
    "join": "api.join",
    "lightning_callback": "api.join",
    "transformers_callback": "api.join",
    "set_log_level": "observe.logs",
    "verify_model_sync": "api.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gossipfl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gossipfl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
