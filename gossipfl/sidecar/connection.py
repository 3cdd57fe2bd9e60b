"""The sidecar's end of one trainer's connection."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any, Callable

from gossipfl.errors import GossipError, UsageError
from gossipfl.node.mailbox import TrainerAwayError
from gossipfl.sidecar.messages import Hello, Report, StateHeader, TrainerScores, fields_of
from gossipfl.sidecar.wire import HEARTBEAT_SECONDS, Message, MessageSocket, WireError, pack
from gossipfl.weights.tensor_bytes import Tensors

_STATUS_SECONDS = 0.05


class TrainerGoneError(GossipError):
    """The trainer has died, fallen silent, or left its block with an exception."""


class TrainerConnection:
    """Sends commands and status to a trainer, and keeps its latest report, until the socket is lost."""

    def __init__(self, wire: MessageSocket, hello: Hello) -> None:
        self.hello = hello
        self.report = Report()
        self.heard_at = time.monotonic()
        self._lost = threading.Event()
        self._wakeup = threading.Event()  # set when a report comes
        self._status: Callable[[], dict[str, Any]] = dict  # asked often, from another thread
        self._wire = wire
        self._changed = threading.Condition()
        self._gone_reason = ""
        self._on_gone: Callable[[str], object] | None = None
        self._requested_id = self._acknowledged_id = 0
        self._state: tuple[StateHeader, Tensors] | None = None
        self._scores: TrainerScores | None = None
        self._interrupted = self._closed = False
        self._interruptible = True
        self._sending_status = threading.Lock()  # or an older status could follow a newer one
        self._sent_status: tuple[dict[str, Any] | None, float] = None, 0.0
        for work in (self._receive_loop, self._status_loop):
            threading.Thread(target=work, name="gossipfl-trainer", daemon=True).start()

    def when_gone(self, call: Callable[[str], object] | None) -> None:
        """`call` gets the reason, once, in any thread."""
        with self._changed:
            self._on_gone = call
            if call and self._gone_reason:
                call(self._gone_reason)

    def send_status_from(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status

    def send_status(self) -> None:
        """Unless it is the last one again, and no heartbeat is due."""
        with self._sending_status:
            status, (sent, sent_at) = self._status(), self._sent_status
            if status != sent or time.monotonic() - sent_at > HEARTBEAT_SECONDS:
                self._sent_status = status, time.monotonic()
                self.send("status", **status)

    def interrupt(self) -> None:
        """Passes Ctrl-C on to the thread that serves this trainer, which gets it where it waits."""
        with self._changed:
            self._interrupted = self._interruptible
            self._changed.notify_all()
        self.wake()

    def raise_if_interrupted(self) -> None:
        if self._interrupted:
            raise KeyboardInterrupt

    def ignore_interrupts(self) -> None:
        """For a node that is leaving already, so that it gets to save."""
        with self._changed:
            self._interrupted, self._interruptible = False, False

    def wake(self) -> None:
        self._wakeup.set()

    def wait_for_news(self, seconds: float) -> None:
        """Until a report has come or `wake` has been called, since the last wait."""
        self._wakeup.wait(seconds)
        self._wakeup.clear()

    def is_lost(self, within: float = 0) -> bool:
        return self._lost.wait(within)

    def send(self, kind: str, arrays: Tensors | None = None, **fields: Any) -> None:
        with contextlib.suppress(OSError):  # the receiving thread reports the loss
            self._wire.send(pack(kind, fields, arrays))

    def read(
        self, what: str, timeout: float | None, arrays: Tensors | None = None, **fields: Any
    ) -> tuple[StateHeader, Tensors]:
        """The trainer's state at its next step. Raises TrainerAwayError if that is over `timeout` away."""
        with self._changed:
            self._requested_id, self._state = self._requested_id + 1, None
        self.send("read", arrays, id=self._requested_id, what=what, **fields)
        with self._changed:
            if not self._wait_for(lambda: self._acknowledged_id == self._requested_id, timeout):
                self._requested_id += 1  # so that a late answer is not kept
                raise TrainerAwayError
            self._wait_for(lambda: self._state)
            state, self._state = self._state, None
        if state is None:
            raise TrainerGoneError(self._gone_reason)
        return state

    def score(self) -> tuple[dict[str, float], int]:
        """Has the waiting trainer evaluate its model. One that has been released has no scores."""
        if self._closed:
            return {}, 0
        self.send("evaluate")
        with self._changed:
            self._wait_for(lambda: self._scores or self._gone_reason)
            scores, self._scores = self._scores, None
        if scores is None:
            raise TrainerGoneError(self._gone_reason)
        return scores.metrics, scores.samples

    def refuse(self, error: Exception) -> None:
        kinds = {UsageError: "usage", TypeError: "keyword"}
        self.send("error", text=str(error), type=kinds.get(type(error), "failure"))
        self.close()

    def close(self) -> None:
        self._closed = True
        self.when_gone(None)
        self._wire.shutdown()

    def _wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """For a caller that holds `_changed`. The loss of the socket ends the wait too."""
        met = self._changed.wait_for(lambda: condition() or self._lost.is_set() or self._interrupted, timeout)
        self.raise_if_interrupted()
        return bool(met)

    def _receive_loop(self) -> None:
        reason = "It has ended without leaving its block."
        try:
            while True:
                self._handle(self._wire.receive())
        except BlockingIOError:
            reason = "It has fallen silent."
        except WireError as error:
            reason = f"It is cut off, as {error}."
        except OSError:
            pass
        finally:
            self._wire.close()
            with self._changed:
                self._note_gone(reason)
                self._lost.set()
                self._changed.notify_all()

    def _handle(self, message: Message) -> None:
        self.heard_at = time.monotonic()
        with self._changed:
            if message.kind == "report":
                report = fields_of(message, Report)
                if report.samples < self.report.samples or report.steps < self.report.steps:
                    raise WireError("its counts have fallen")
                self.report = report
                if report.ending == "leave":
                    self._note_gone("It has left its block with an exception.")
                self._wakeup.set()
            elif message.kind in ("reading", "state"):
                header = fields_of(message, StateHeader)
                self._acknowledged_id = header.id
                if message.kind == "state" and header.id == self._requested_id:
                    self._state = (header, message.arrays)
                self._changed.notify_all()
            elif message.kind == "scores":
                self._scores = fields_of(message, TrainerScores)
                self._changed.notify_all()

    def _note_gone(self, reason: str) -> None:
        if not self._gone_reason:
            self._gone_reason = reason
            self._changed.notify_all()
            if self._on_gone:
                self._on_gone(reason)

    def _status_loop(self) -> None:
        while not self._lost.is_set():
            self.send_status()
            self._lost.wait(_STATUS_SECONDS)
