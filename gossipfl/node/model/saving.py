"""What a run writes to its state folder about the model: checkpoints and the result."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Callable

from gossipfl.errors import GossipError, UsageError
from gossipfl.node.runtime import Runtime
from gossipfl.store.checkpoints import Checkpoint, Totals
from gossipfl.store.files import write_atomically
from gossipfl.store.folder import StateFolder

MIN_SAVE_SECONDS = 10.0
BYTES_PER_SECOND = 2**20  # on average, to spare SD cards


def save_interval(size: int) -> float:
    return max(MIN_SAVE_SECONDS, size / BYTES_PER_SECOND)


class Saver:
    """Writes off the event loop, and keeps the folder in place while the run lasts."""

    def __init__(
        self, runtime: Runtime, folder: StateFolder, opened: Checkpoint, totals: Callable[[], Totals]
    ) -> None:
        self.model_path = str(folder.shown / folder.model.name)
        self._runtime, self._folder, self._totals = runtime, folder, totals
        self._saved = weakref.ref(opened)  # weak, or an old snapshot would stay in memory
        self._saved_contents = _contents(opened)
        self._saved_at = runtime.now()
        self._stopped = False
        self._folder_lost = ""  # why

    def due(self, checkpoint: Checkpoint, size: int) -> bool:
        """A node that only waits takes snapshots too, but they hold nothing new."""
        waited = self._runtime.now() - self._saved_at
        return _contents(checkpoint) != self._saved_contents and waited >= save_interval(size)

    async def save(self, checkpoint: Checkpoint) -> None:
        """Unless it is on disk already, or holds nothing worth keeping."""
        log, provenance, self._saved_at = self._runtime.log, checkpoint.provenance, self._runtime.now()
        worthless = not (provenance.work or provenance.history.depth)
        if checkpoint is self._saved() or worthless or self._stopped:
            return
        try:
            await _in_thread(
                partial(self._folder.save_checkpoint, replace(checkpoint, totals=self._totals()))
            )
        except OSError as error:
            detail = f"Cannot write to {self._folder.shown}: {error.strerror}. The last one stands."
            log.error("checkpoint not saved", detail=detail)
        else:
            self._saved, self._saved_contents = weakref.ref(checkpoint), _contents(checkpoint)
            log.debug("checkpoint saved", work=provenance.work)

    def stop(self) -> None:
        """No more checkpoints are written."""
        self._stopped = True

    async def write_model(self, data: bytes, private: bytes) -> None:
        if private:
            await self._write_result(partial(_write_if_different, self._folder.private, private))
        await self._write_result(partial(_write_if_different, self._folder.model, data))

    async def write_report(self, fields: dict[str, Any]) -> None:
        await self._write_result(partial(self._folder.write_result, fields))

    def last_report(self) -> dict[str, Any]:
        return self._folder.read_result()

    def warn_of_snapshots(self, error: OSError) -> None:
        detail = f"Cannot write to {self._folder.shown}: {error.strerror}. Snapshots are now kept in RAM."
        self._runtime.warn_once("snapshot not saved", detail)

    def check_folder(self) -> None:
        """Makes it again if it has been deleted or moved."""
        try:
            if not self._folder_lost and self._folder.mend():
                detail = f"{self._folder.shown} was deleted or moved while in use."
                self._runtime.warn_once("state folder made again", detail)
        except UsageError as error:
            self._folder_lost, self._stopped = str(error), True
            self._runtime.log.error("state folder lost", detail=f"{error} This node saves nothing more.")
        except OSError:
            pass  # each write that fails says so

    async def _write_result(self, write: Callable[[], None]) -> None:
        self.check_folder()
        if self._folder_lost:
            raise GossipError(f"Cannot write the result. {self._folder_lost}")
        try:
            await _in_thread(write)
        except OSError as error:
            raise GossipError(
                f"Cannot write the result to {self._folder.shown}: {error.strerror}. Mend that and run again."
            ) from None


def _contents(checkpoint: Checkpoint) -> tuple[object, ...]:
    provenance = checkpoint.provenance
    return provenance.lineage, provenance.history, provenance.recent, provenance.result


def _write_if_different(path: Path, data: bytes) -> None:
    """Whatever watches the file's time is not told of a new model when there is none."""
    with contextlib.suppress(OSError):
        if path.stat().st_size == len(data) and path.read_bytes() == data:
            return
    write_atomically(path, data)


async def _in_thread(write: Callable[[], object]) -> None:
    """Not the runtime's worker, which a slow disk would keep from its array work."""
    await asyncio.get_running_loop().run_in_executor(None, write)
