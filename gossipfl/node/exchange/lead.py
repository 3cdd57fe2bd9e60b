"""What happens when exchanges cannot keep up with training: the trainer waits, or the user is warned."""

from __future__ import annotations

import math

from gossipfl.learning.tuning import Tuning
from gossipfl.node.mailbox import Mailbox
from gossipfl.node.model.enrolment import Enrolment
from gossipfl.node.runtime import Runtime

_QUIET_SECONDS = 2.0  # with no mix under way, after which there is nobody to wait for
_WINDOW_SECONDS = 10.0
_WAITS_TO_TELL = 0.5  # of the exchanges
_TOO_FEW = 2  # times the steps that the data allow between pulls


class LeadWatch:
    """Owns the limit on the trainer's steps without a pull."""

    def __init__(self, runtime: Runtime, mailbox: Mailbox, enrolment: Enrolment) -> None:
        self._runtime, self._mailbox = runtime, mailbox
        self._given, self._by_need = enrolment.max_lead, enrolment.waits_for_links
        self._window: tuple[float, int, int, int] | None = None  # its start, with the counts then

    def update(self, needed: float, exchanges: int, quiet_seconds: float, *, mixing: bool) -> None:
        """`needed` is the learning rule's limit, and `mixing` says that we train beside a neighbour."""
        mailbox, now = self._mailbox, self._runtime.now()
        limit = self._given or (needed if self._by_need else math.inf)
        mailbox.limit_lead(limit if mixing and quiet_seconds < _QUIET_SECONDS else math.inf)
        counts = (now, mailbox.steps, mailbox.waited_steps, exchanges)
        if not mixing or self._window is None:
            self._window = counts if mixing else None
        elif now - self._window[0] >= _WINDOW_SECONDS and exchanges > self._window[3]:
            _, steps, waits, pulls = (new - old for new, old in zip(counts, self._window))
            self._window = counts
            self._tell(steps / pulls, waits / pulls, needed)

    def _tell(self, steps_per_pull: float, waits_per_pull: float, needed: float) -> None:
        if self._by_need and waits_per_pull > _WAITS_TO_TELL:
            self._runtime.warn_once(
                "training slowed",
                "The nodes' data differ, and exchanges cannot keep up, so training waits for them. "
                "A faster link or a larger --batch would help.",
            )
        elif not (self._by_need or self._given) and steps_per_pull > _TOO_FEW * needed:
            self._runtime.warn_once(
                "exchanges too rare",
                "The nodes' data differ, and exchanges cannot keep up, which costs accuracy. "
                f"Pass max_lead={Tuning.max_lead} to join(), and step() waits for them.",
            )
