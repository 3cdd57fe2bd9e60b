"""An event loop in a thread of its own."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import Future
from typing import Any, Coroutine, TypeVar

from gossipfl.observe.logs import Log

T = TypeVar("T")


class LoopThread:
    def __init__(self, log: Log) -> None:
        self._loop = asyncio.new_event_loop()
        # Otherwise asyncio prints a traceback whenever a peer drops a TLS connection at the wrong moment.
        self._loop.set_exception_handler(lambda _, context: log.debug("event loop", detail=str(context)))
        self._thread = threading.Thread(target=self._run, name="gossipfl-node", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(2)

    def _run(self) -> None:
        loop = self._loop
        asyncio.set_event_loop(loop)
        loop.run_forever()
        remaining = asyncio.all_tasks(loop)
        for task in remaining:
            task.cancel()
        if remaining:
            loop.run_until_complete(asyncio.wait(remaining, timeout=1))
        loop.close()
