"""A board's sensors, and whether it is too hot to train. The life cycle decides when that pauses training."""

from __future__ import annotations

import asyncio
import math
from dataclasses import replace
from typing import Callable

from gossipfl.node.mailbox import Mailbox
from gossipfl.node.runtime import Runtime
from gossipfl.protocol.board import COOLING_DEGREES, Board, must_cool

_READ_SECONDS = 1.0
_REMIND_SECONDS = 300.0


class Heat:
    """Owns the latest readings, and tells the user when heat pauses the trainer."""

    def __init__(self, runtime: Runtime, mailbox: Mailbox, limit: float) -> None:
        self.too_hot = False
        self._runtime = runtime
        self._mailbox = mailbox
        self._limit = limit
        self._reading: Board | None = None
        self._warned_at = -math.inf

    @property
    def board(self) -> Board | None:
        """For our row."""
        return replace(self._reading, too_hot=True) if self._reading and self._pausing else self._reading

    @property
    def _pausing(self) -> bool:
        return self.too_hot and self._mailbox.paused

    def watch(self, read: Callable[[], Board], on_reading: Callable[[], object]) -> None:
        async def look() -> None:
            board = self._reading = await asyncio.get_running_loop().run_in_executor(None, read)
            was_paused = self._pausing
            self.too_hot = must_cool(board.celsius, self._limit, cooling=self.too_hot)
            on_reading()
            self._tell_user(board.celsius, was_paused=was_paused)
            await asyncio.sleep(_READ_SECONDS)

        self._runtime.repeat(look)

    def _tell_user(self, celsius: float | None, *, was_paused: bool) -> None:
        runtime = self._runtime
        if self._limit and celsius is None:
            detail = "/sys/class/thermal gives no reading, so heat cannot pause this node."
            runtime.warn_once("no temperature", detail)
        if was_paused and not self.too_hot:
            self._warned_at = -math.inf
            runtime.log.info("cooled down", celsius=celsius, detail="Training goes on.")
        if self._pausing and runtime.now() - self._warned_at > _REMIND_SECONDS:
            self._warned_at = runtime.now()
            runtime.log.warning(
                "too hot",
                celsius=celsius,
                detail=f"Training is paused until the board is down to {self._limit - COOLING_DEGREES:g} C. "
                "Check its fan, choose a lower power mode, or raise --max-temperature.",
            )
