"""Noticing that our own trainer has stopped taking steps, so that peers need not wait for it."""

from __future__ import annotations

from gossipfl.node.mailbox import Mailbox
from gossipfl.node.runtime import Runtime

IDLE_SECONDS, _IDLE_STEPS = 3.0, 5
STALL_SECONDS, _STALL_STEPS = 30.0, 20
_FIRST_STEP_FACTOR = 4  # it may compile kernels and start loader workers
_AWAY_FACTOR = 20  # for a trainer that has said that it evaluates


class StallWatch:
    """A stall is a pause well beyond the trainer's steps, and twice any that it has come back from."""

    def __init__(self, runtime: Runtime, mailbox: Mailbox) -> None:
        self.idle = self.stalled = False
        self._runtime, self._mailbox = runtime, mailbox
        self._first_count = self._count = mailbox.samples
        self._since: float | None = None
        self._longest = 0.0

    def update(self, now: float, *, training: bool) -> None:
        mailbox = self._mailbox
        if (
            self._since is None
            or not training
            or mailbox.samples != self._count
            or mailbox.lead >= mailbox.max_lead
        ):
            if training and self._since is not None:
                self._longest = max(self._longest, now - self._since)
            self._since, self._count = now if training else None, mailbox.samples
            self.idle = self.stalled = False
            return
        limit = max(STALL_SECONDS, _STALL_STEPS * mailbox.step_seconds)
        limit *= (
            _AWAY_FACTOR if mailbox.is_away else _FIRST_STEP_FACTOR if self._count == self._first_count else 1
        )
        self.idle = now - self._since > max(IDLE_SECONDS, _IDLE_STEPS * mailbox.step_seconds)
        if not self.stalled and now - self._since > max(limit, 2 * self._longest):
            self.stalled = True
            detail = f"It has taken no step for {now - self._since:.0f} s. The fleet no longer waits for it."
            self._runtime.log.warning("trainer stalled", detail=detail)
