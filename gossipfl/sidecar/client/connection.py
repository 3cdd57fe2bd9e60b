"""The trainer's end of the connection to its sidecar."""

import collections
import contextlib
import os
import queue
import socket
import struct
import threading
import time
from typing import Any, Callable, Optional, Tuple

from gossipfl.sidecar.wire import (
    HEARTBEAT_SECONDS,
    Message,
    MessageSocket,
    Named,
    WireError,
    address_of,
    pack,
)

_RECONNECT_SECONDS = 0.2
_REFUSED_SECONDS = 5.0  # before a sidecar that has refused is asked again
_REPORT_SECONDS = 0.01  # the least between two reports, however fast the steps

Reply = Callable[[Any], None]


class SidecarConnection:
    """Sends reports and queues the sidecar's commands, in two threads. It reconnects whenever it is lost."""

    def __init__(self, path: str, hello: Any, report: Callable[[], Named]) -> None:
        self.commands: queue.Queue[Tuple[Message, Reply]] = queue.Queue()
        self.status: Named = {"peers": [], "others": 0, "budget": 0, "done_at": None}
        self.connected = False
        self.heard_at = time.monotonic()
        self._path = path
        self.hello = hello  # for the next sidecar
        self._report = report
        self._wire: Optional[MessageSocket] = None
        self._wakeup = threading.Event()
        self._closed = threading.Event()
        threading.Thread(target=self._reconnect_loop, name="gossipfl-receive", daemon=True).start()

    def report_soon(self) -> None:
        if not self._wakeup.is_set():
            self._wakeup.set()

    def close(self) -> None:
        self._closed.set()
        wire = self._wire
        if wire:
            wire.shutdown()

    def _reconnect_loop(self) -> None:
        while not self._closed.is_set():
            pause = _REFUSED_SECONDS
            try:
                self._receive_loop(self._connect())
            except (PermissionError, WireError) as error:
                reason = error if isinstance(error, WireError) else "it is another user's"
                text = f"Cannot use the sidecar at {self._path}: {reason}."
                self._queue_event("error", text=text, type="usage")
            except OSError:
                pause = _RECONNECT_SECONDS
            if self.connected:
                self.connected = False
                self.status = {**self.status, "peers": [], "paused": False, "max_lead": None, "waiting": ""}
                self._queue_event("lost")
            self._closed.wait(pause)

    def _connect(self) -> MessageSocket:
        with contextlib.ExitStack() as on_failure, address_of(self._path) as address:
            sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            sock.settimeout(HEARTBEAT_SECONDS)
            sock.connect(address)
            # In a folder that others can write to, the socket could be anyone's.
            _, user, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if os.geteuid() != 0 and user not in (0, os.geteuid()):
                raise PermissionError
            on_failure.pop_all()
        return MessageSocket(sock)

    def _receive_loop(self, wire: MessageSocket) -> None:
        """Returns after the sidecar's `end` or `error`."""
        self._wire = wire
        outbox = collections.deque([self.hello])

        def reply(packed: Any) -> None:
            outbox.append(packed)
            self._wakeup.set()

        threading.Thread(
            target=self._send_loop, args=(wire, outbox), name="gossipfl-send", daemon=True
        ).start()
        try:
            while not self._closed.is_set():
                message = wire.receive()
                self.connected, self.heard_at = True, time.monotonic()
                if message.kind == "status":
                    self.status = {**self.status, **message.fields}
                    continue
                self.commands.put((message, reply))
                if message.kind == "end":
                    self._closed.set()
                if message.kind == "error":
                    return
        finally:
            wire.close()

    def _send_loop(self, wire: MessageSocket, outbox: Any) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._wakeup.clear()
                while outbox:
                    wire.send(outbox.popleft())
                wire.send(pack("report", self._report()))
                time.sleep(_REPORT_SECONDS)
                self._wakeup.wait(HEARTBEAT_SECONDS)

    def _queue_event(self, kind: str, **fields: Any) -> None:
        """Tells the trainer of something on this side, in order with the commands."""
        self.commands.put((Message(kind, fields, {}), lambda packed: None))
