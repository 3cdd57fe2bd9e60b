"""`orders.json`: the orders that a node has heard, so that it obeys them after a restart too.

An observer keeps the revocations that it has heard in a file of the same format.
"""

from __future__ import annotations

from pathlib import Path
from typing import Tuple

import msgspec

from gossipfl.errors import UsageError
from gossipfl.protocol.orders import SignedOrders
from gossipfl.protocol.records import Text
from gossipfl.store.files import write_atomically

FORMAT = 1


class StoredOrders(msgspec.Struct, frozen=True):
    """The file's fields. Bytes are in base 64."""

    format: int = FORMAT
    orders: SignedOrders = ()
    foreign: SignedOrders = ()  # those that did not verify at the last start, which may have had a wrong key
    met: Tuple[Text, ...] = ()  # a sample of the node's peers, the latest first
    device_key: bool = False  # the node last ran with one


def read_orders(path: Path) -> StoredOrders:
    """Raises ValueError if the file is damaged."""
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        version = msgspec.convert(fields.get("format"), int)
        if version <= FORMAT:
            return msgspec.convert(fields, StoredOrders)
    except FileNotFoundError:
        return StoredOrders()
    except (OSError, msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from None
    raise UsageError(f"{path} is from a newer gossipfl. Upgrade to use it.")


def write_orders(path: Path, stored: StoredOrders) -> None:
    write_atomically(path, msgspec.json.encode(stored) + b"\n")
