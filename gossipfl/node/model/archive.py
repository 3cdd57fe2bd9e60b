"""The versions that this node keeps: filing them, and fetching those that it needs from its peers."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import hashlib
import shutil
from functools import partial
from typing import Callable, TypeVar

from gossipfl.errors import PeerError
from gossipfl.net.transport import Transport
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.model.ancestry import Ancestry
from gossipfl.node.model.files import ModelFiles
from gossipfl.node.runtime import Runtime
from gossipfl.protocol.messages import Catalogue, Grant
from gossipfl.protocol.records import MAX_COUNT
from gossipfl.protocol.versions import Version
from gossipfl.remote.queries import fetch_version_from
from gossipfl.store.folder import StateFolder
from gossipfl.store.model_file import parse_model
from gossipfl.store.versions import VersionStore
from gossipfl.weights.tensor_bytes import Tensors

T = TypeVar("T")

_RETRY_SECONDS = 1.0
_IDLE_SECONDS = 60.0
_ROOM = 4  # times a model's size: for a version, the current one's copy, and a checkpoint
_MAX_FAILURES = 3  # with one peer, for one version


class Archive:
    """The only writer of `versions/` while the node runs. It reads and writes off the event loop."""

    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        transport: Transport,
        folder: StateFolder,
        ancestry: Ancestry,
        files: ModelFiles,
        keep: int,
    ) -> None:
        self.current = str(folder.read_result().get("model_sha256", ""))  # the one in model.safetensors
        self._runtime, self._fleet, self._transport = runtime, fleet, transport
        self._folder, self._ancestry, self._files, self._keep = folder, ancestry, files, keep
        self._writing = asyncio.Lock()
        self._failures: dict[tuple[str, str], int] = {}  # by version and peer
        self._note_numbers()

    @property
    def _store(self) -> VersionStore:
        return self._folder.versions

    def get(self, sha256: str) -> Version | None:
        """Only if we have its model too."""
        return self._store.get(sha256) if self._store.path(sha256) else None

    def next_number(self, *taken: int) -> int:
        peers = (member.last_version for member in self._fleet.live())
        return min(max(self.last_number, 0, *peers, *taken) + 1, MAX_COUNT)

    def catalogue(self, limit: int) -> Catalogue:
        known = self._store.versions()
        first = max(len(known) - limit, 0)
        versions = tuple(each for at, each in enumerate(known) if at >= first or each.sha256 == self.current)
        return Catalogue(
            versions, tuple(each.sha256 for each in versions if self.get(each.sha256)), self.current
        )

    async def read(self, sha256: str) -> bytes:
        """Empty if we lack it."""
        with contextlib.suppress(OSError):
            return await self._in_thread(partial(self._read, sha256))
        return b""

    async def add(self, version: Version, data: bytes = b"") -> str:
        """Returns a sentence for the user on where it is, or why it is not."""
        await self.make_room(len(data))
        try:
            await self._in_thread(partial(self._store.add, version, data))
        except OSError as error:
            detail = f"Cannot write version {version.number} to {self._folder.shown}: {error.strerror}."
            self._runtime.log.error("version not saved", detail=detail)
            return detail
        self._note_numbers()
        return f"It is kept as version {version.number}."

    async def private_tensors(self, sha256: str) -> Tensors:
        """Those that went with a version here. Empty if this device never held it, or keeps none private."""
        if self._store.private_path(sha256).is_file():
            with contextlib.suppress(OSError):
                data = await self._in_thread(partial(self._store.read_private, sha256))
                return await self._runtime.offload(self._files.parse_private, data)
        return {}

    async def add_private(self, sha256: str, data: bytes) -> bytes:
        """Files the private tensors of a version, and returns the file that now goes with it."""
        try:
            return data and await self._in_thread(partial(self._add_private, sha256, data))
        except OSError as error:
            detail = f"Cannot write a version's private tensors to {self._folder.shown}: {error.strerror}."
            self._runtime.log.error("version not saved", detail=detail)
            return data

    async def make_room(self, size: int) -> bool:
        """On a disk that is nearly full, earlier versions give way to new work. Returns whether any has."""
        before = keep = len(self._store.versions())
        with contextlib.suppress(OSError):
            while keep > 1 and shutil.disk_usage(self._folder.path).free < _ROOM * size:
                keep -= 1
                await self._prune(keep, "warning", "The disk is nearly full, so version {} has been removed.")
        return len(self._store.versions()) < before

    async def remove(self, sha256: str) -> None:
        with contextlib.suppress(OSError):
            await self._in_thread(partial(self._store.remove, sha256))
        self._note_numbers()

    def made_current(self, sha256: str) -> None:
        self.current = sha256
        self._note_numbers()

    async def prune(self) -> None:
        await self._prune(
            self._keep, "debug", "Version {} has made room for later ones: see --keep-versions."
        )

    def awaits_parents(self) -> bool:
        return any(self._sources(parent) for parent in self._ancestry.parents)

    async def fetch_parents(self) -> None:
        """During the round, so that its version can be scored at once."""
        parents = self._ancestry.parents
        self._failures = {key: count for key, count in self._failures.items() if key[0] in parents}
        for parent in parents:
            if sources := self._sources(parent):
                await self._fetch(parent, self._runtime.rng.choice(sources))
                return
        await self._runtime.wait_for_change(_RETRY_SECONDS if parents else _IDLE_SECONDS)
        if self._fleet.roster().large:  # it changes all the time
            await asyncio.sleep(_RETRY_SECONDS)

    async def _prune(self, keep: int, level: str, detail: str) -> None:
        current = self._store.get(self.current)
        named = (each.sha256 for each in self._ancestry.versions)
        needed = {*self._ancestry.parents, *named, *(current.parents[:1] if current else ())}
        with contextlib.suppress(OSError):  # the next write that fails says so
            for version in await self._in_thread(partial(self._store.prune, keep, self.current, needed)):
                log = getattr(self._runtime.log, "warning" if version.kept else level)
                log("version removed", sha256=version.sha256[:12], detail=detail.format(version.number))

    def _read(self, sha256: str) -> bytes:
        """A current version that was deleted from `versions/` is filed again from model.safetensors."""
        version, data = self._store.get(sha256), self._store.read(sha256)
        if version and not data and sha256 == self.current:
            data = self._folder.model.read_bytes()
            if hashlib.sha256(data).hexdigest() != sha256:
                return b""
            self._store.add(version, data)
        return data

    def _add_private(self, sha256: str, data: bytes) -> bytes:
        """Grown tensors would not fit the file of a version from before a class was added."""
        kept = self._store.read_private(sha256)
        with contextlib.suppress(ValueError):
            if self._files.needs_growing(parse_model(kept)):
                return kept
        self._store.add_private(sha256, data)
        return data

    def _sources(self, sha256: str) -> list[str]:
        roster = self._fleet.roster()
        peers = () if self.get(sha256) else roster.callable(roster.same_lineage)
        return [each.id for each in peers if self._failures.get((sha256, each.id), 0) < _MAX_FAILURES]

    async def _fetch(self, sha256: str, peer: str) -> None:
        member = next(each for each in self._fleet.roster().same_lineage if each.id == peer)
        failures, rest = 1, _RETRY_SECONDS
        with contextlib.suppress(PeerError):
            found = await fetch_version_from(self._transport, member, sha256)
            if not isinstance(found, Grant):
                await self.add(*found)
            failures, rest = (
                (0, _RETRY_SECONDS) if isinstance(found, Grant) and found.busy else (_MAX_FAILURES, 0)
            )
        self._failures[sha256, peer] = self._failures.get((sha256, peer), 0) + failures
        self._runtime.changed()
        await asyncio.sleep(rest)

    def _note_numbers(self) -> None:
        current = self._store.get(self.current)
        self.current_number = current.number if current else 0
        self.last_number = max((each.number for each in self._store.versions()), default=0)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        async with self._writing:
            if not self._folder.locked:
                raise OSError(errno.EBUSY, "it is no longer this node's")
            return await asyncio.get_running_loop().run_in_executor(None, work)
