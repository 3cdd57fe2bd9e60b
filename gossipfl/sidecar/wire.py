"""The format of the messages between a trainer and its sidecar, and the socket that carries them.

A message is _PREFIX, a JSON header [kind, fields, [[name, type, shape], ...]], and the arrays' bytes.
Each of these begins at a multiple of 8. No version may change _PREFIX.

Both sides use this module, so it runs on Python 3.6.
"""

import contextlib
import json
import operator
import os
import socket
import struct
import threading
from typing import Any, Dict, Iterator, NamedTuple, Optional, Tuple

import numpy as np

from gossipfl.errors import UsageError

Named = Dict[str, Any]

VERSION = 1
HEARTBEAT_SECONDS = 1.0  # each side sends at least this often
SILENCE_SECONDS = 20  # after which the other side counts as gone
MAX_HEADER_BYTES = 16 * 2**20
MAX_ARRAY_BYTES = 32 * 2**30  # in one message, as in a checkpoint
_PREFIX = struct.Struct("<8sII")  # _MAGIC, the version, and the header's length
_MAGIC = b"gossipfl"
_MAX_ADDRESS_BYTES = 100  # Linux allows 107
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = {name: np.dtype(name) for name in ("bool", "float32", "float64", *_INTEGERS)}


class Message(NamedTuple):
    """One message, as it was received."""

    kind: str
    fields: Named
    arrays: Named


class WireError(ValueError):
    """What arrived is no message of this version."""


def pack(kind: str, fields: Optional[Named] = None, arrays: Optional[Named] = None) -> Any:
    """A message as one buffer, which holds a copy of the arrays. Floats are at least float32 in it."""
    arrays = arrays or {}
    table = [(name, _wire_type(array.dtype.name), array.shape) for name, array in arrays.items()]
    header = json.dumps([kind, fields or {}, table], default=_jsonable).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES:
        raise UsageError(f"The tensor and class names are over the limit of {MAX_HEADER_BYTES:,} bytes.")
    head = _PREFIX.pack(_MAGIC, VERSION, len(header)) + header
    buffer, slots = _lay_out(table, len(head))
    buffer[: len(head)] = np.frombuffer(head, np.uint8)
    for name, slot in slots.items():
        slot[...] = arrays[name]
    return buffer


def prefixed(**groups: Any) -> Named:
    """Several groups of named arrays, as those of one message."""
    return {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}


def group_of(group: str, arrays: Named) -> Named:
    return {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(group + "/")}


class MessageSocket:
    """A connected socket. Any thread may send, and one may receive. Both raise OSError once it is lost."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._sending = threading.Lock()
        # With Python's own timeouts, a large message would need the interpreter's lock hundreds of times.
        connected.settimeout(None)
        for limit in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connected.setsockopt(socket.SOL_SOCKET, limit, struct.pack("ll", SILENCE_SECONDS, 0))

    def send(self, packed: Any) -> None:
        with self._sending:
            try:
                self._socket.sendall(packed, socket.MSG_NOSIGNAL)
            except BaseException:
                self.shutdown()  # nothing may follow half a message
                raise

    def receive(self) -> Message:
        magic, version, length = _PREFIX.unpack(self._fill(bytearray(_PREFIX.size)))
        if magic != _MAGIC:
            raise WireError("it does not speak gossipfl's protocol")
        if version != VERSION:
            raise WireError(
                f"it speaks version {version} of the protocol, and this side version {VERSION}; "
                "write the client anew with `gossipfl sidecar --write-client .`"
            )
        if length > MAX_HEADER_BYTES:
            raise WireError(f"its header has {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        header = self._fill(bytearray(length))
        try:
            kind, fields, table = json.loads(header.decode())
            buffer, arrays = _lay_out(table, 0)
            message = Message(str(kind), dict(fields), arrays)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError, MemoryError) as error:
            raise WireError(f"its message is not valid ({error!s:.100})") from None
        self._fill(buffer)
        return message

    def shutdown(self) -> None:
        """Wakes both ends, even if a forked loader holds the socket. What has arrived can still be read."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """For the thread that receives."""
        self.shutdown()
        with self._sending:
            self._socket.close()

    def _fill(self, buffer: Any) -> Any:
        rest = memoryview(buffer)
        while rest.nbytes:
            count = self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionResetError("the other side has hung up")
            rest = rest[count:]
        return buffer


def socket_path(given: Any) -> str:
    """Where both sides look for the socket."""
    path: str = given or os.environ.get("GOSSIPFL_SOCKET", "").strip() or "gossipfl.sock"
    return os.path.expanduser(path)


@contextlib.contextmanager
def address_of(path: str) -> Iterator[str]:
    """A name for `path` that is short enough for a socket, however deep its folder lies."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS_BYTES:
        yield path
        return
    folder = os.open(os.path.dirname(path) or ".", os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def _wire_type(name: str) -> str:
    if name in _TYPES:
        return name
    return "float32" if name.endswith("float16") else "float64"


def _lay_out(table: Any, start: int) -> Tuple[Any, Named]:
    """An empty buffer, and the place of each array in it."""
    starts = []
    for _, kind, shape in table:
        size = _TYPES[kind].itemsize
        for side in shape:
            if operator.index(side) < 0 or start + size * side > MAX_ARRAY_BYTES:
                raise UsageError(f"The arrays must hold from 0 to {MAX_ARRAY_BYTES:,} bytes.")
            size *= side
        starts.append(start)
        start += size + -size % 8
    buffer = np.zeros(start, np.uint8)
    return buffer, {
        name: np.ndarray(shape, kind, buffer, at) for (name, kind, shape), at in zip(table, starts)
    }


def _jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
