"""The event loop's services: a clock, background tasks, a worker thread, wake-ups and the log."""

from __future__ import annotations

import asyncio
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Awaitable, Callable, TypeVar

from gossipfl.observe.logs import Log
from gossipfl.observe.notices import NoticeLog

T = TypeVar("T")

_MAX_REMEMBERED_WARNINGS = 256
_REMEMBERED_SECONDS = 24 * 3600.0  # or after some months a node would have no room for a new warning
_MAX_WAIT_SECONDS = 3600.0
_OUT_OF_MEMORY = (
    "Out of memory, so this node cannot exchange or save for now. It keeps trying. "
    "Lower --batch, use --snapshots-on disk, or start anew with a smaller model."
)


class Runtime:
    """Knows nothing of fleets or models. It must be made on the event loop."""

    def __init__(
        self,
        log: Log,
        rng: random.Random,
        cpu_clock: Callable[[], float] = time.thread_time,
        idle_cores: Callable[[], float] = float,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time
        self.started = self.now()
        self.log = NoticeLog(log, self.now)
        self.rng, self.idle_cores = rng, idle_cores
        self._on_fault: Callable[[BaseException], object] = lambda error: None
        self._cpu_clock = cpu_clock
        self._tasks: dict[asyncio.Future[None], None] = {}  # in order, so that a simulated run repeats
        self._worker = ThreadPoolExecutor(1, "gossipfl-arrays")
        self._worker_seconds = 0.0
        self._warned: dict[str, float] = {}  # and when
        self._last_reminder = ("", -math.inf)
        self._waiters: dict[asyncio.Future[None], None] = {}

    def cpu_seconds(self) -> float:
        """The processor time of the node's own threads."""
        return self._cpu_clock() + self._worker_seconds

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        """Array work, off the event loop. Calls run one at a time, in order."""

        def timed() -> T:
            began = self._cpu_clock()
            try:
                return work(*arguments)
            finally:
                self._worker_seconds += self._cpu_clock() - began

        return await self._loop.run_in_executor(self._worker, timed)

    async def wait_for_change(self, seconds: float) -> None:
        """Sleeps for at most this long, and no longer than until `changed` is called."""
        waiter = self._loop.create_future()
        timer = self._loop.call_later(min(seconds, _MAX_WAIT_SECONDS), _wake, waiter)
        self._waiters[waiter] = None
        try:
            await waiter
        finally:
            timer.cancel()
            del self._waiters[waiter]

    def changed(self) -> None:
        """An owner calls this when it has changed something that others may be waiting for."""
        for waiter in self._waiters:
            _wake(waiter)

    def spawn(self, work: Awaitable[None]) -> asyncio.Future[None]:
        task = asyncio.ensure_future(work)
        self._tasks[task] = None
        task.add_done_callback(self._ended)
        return task

    def repeat(self, work: Callable[[], Awaitable[None]]) -> asyncio.Future[None]:
        """Runs `work` again and again. A fault of ours in it is reported, and training goes on."""

        async def forever() -> None:
            while True:
                try:
                    await work()
                except Exception as error:
                    self.report_fault(error)
                    await asyncio.sleep(5)

        return self.spawn(forever())

    def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        while self._tasks:  # before Python 3.12, wait_for can swallow a cancellation
            self.cancel_tasks()
            await asyncio.wait(self._tasks, timeout=0.1)
        self._worker.shutdown()

    def warn_once(self, event: str, detail: str) -> None:
        if self._first_time(detail):
            self.log.warning(event, detail=detail)

    def remind(self, event: str, detail: str, every: float) -> None:
        """Logs what the node waits for, if that has changed or was last logged `every` seconds ago."""
        last, logged_at = self._last_reminder
        if detail != last or self.now() >= logged_at + every:
            self._last_reminder = (detail, self.now())
            self.log.info(event, detail=detail)

    def on_fault(self, call: Callable[[BaseException], object]) -> None:
        self._on_fault = call

    def report_fault(self, error: BaseException) -> None:
        if isinstance(error, MemoryError):
            if self._first_time(_OUT_OF_MEMORY):
                self.log.error("out of memory", detail=_OUT_OF_MEMORY)
        elif self._first_time(repr(error)):
            self.log.error("internal error", exc_info=error)
            self._on_fault(error)

    def _first_time(self, complaint: str) -> bool:
        now = self.now()
        self._warned = {text: at for text, at in self._warned.items() if now - at < _REMEMBERED_SECONDS}
        first = complaint not in self._warned and len(self._warned) < _MAX_REMEMBERED_WARNINGS
        if first:
            self._warned[complaint] = now
        return first

    def _ended(self, task: asyncio.Future[None]) -> None:
        del self._tasks[task]
        error = None if task.cancelled() else task.exception()
        if error:
            self.report_fault(error)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
