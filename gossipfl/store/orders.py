"""`orders.json`: the orders that a node has heard, so that it obeys them after a restart too."""

from __future__ import annotations

from pathlib import Path

import msgspec

from gossipfl.errors import UsageError
from gossipfl.protocol.orders import SignedOrders
from gossipfl.protocol.records import Count
from gossipfl.store.files import write_atomically

FORMAT = 1


class StoredOrders(msgspec.Struct, frozen=True):
    """The file's fields. Bytes are in base 64."""

    format: int = FORMAT
    orders: SignedOrders = ()
    last_stop: Count = 0  # the number of the last `stop` that is dealt with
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
