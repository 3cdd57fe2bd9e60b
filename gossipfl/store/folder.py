"""The state folder `<project>/<name>/`: what lies in it, and the lock that gives it to one node."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable

import filelock

from gossipfl.errors import UsageError
from gossipfl.store import forks
from gossipfl.store.checkpoints import Checkpoint, Checkpoints
from gossipfl.store.files import PARTIAL_SUFFIX, write_atomically
from gossipfl.store.model_file import ModelFile, read_model
from gossipfl.store.versions import VersionStore

FORMAT = 1
CHECKPOINTS = "checkpoints"
CURVES = "curves.svg"
DISPLACED = "displaced"  # where releases before versions kept a model that another had replaced
IDENTITY = "folder.json"
LOCK = "lock"
METRICS = "metrics.csv"
MODEL = "model.safetensors"
ORDERS = "orders.json"
PREVIOUS = "previous"
PRIVATE = "private.safetensors"
RESULT = "result.json"
SAMPLES = "samples"
VERSIONS = "versions"
_REMEMBERED_PROCESSES = 16


class LockedError(UsageError):
    """Another process holds the state folder."""


class StateFolder:
    """The paths in a run's folder, which one node holds under a lock."""

    def __init__(self, path: Path) -> None:
        """Makes the folder if need be and locks it."""
        self.shown = path  # as the user wrote it
        self.path = path.absolute()  # the program may change its working directory later
        self.model = self.path / MODEL
        self.private = self.path / PRIVATE
        self.personal = self.path / "personal.safetensors"
        self.peft = self.path / "adapter"
        self.events = self.path / "tensorboard"
        self.best = self.path / "weights" / "best.pt"  # a detector, for Ultralytics' own commands
        self.metrics = self.path / METRICS
        self.results_table = self.path / "results.csv"  # a detector's, as Ultralytics writes it
        self.curves = self.path / CURVES
        self.result = self.path / RESULT
        self.orders = self.path / ORDERS
        self.checkpoints = Checkpoints(self.path / CHECKPOINTS)
        self._lock = filelock.FileLock(self.path / LOCK, timeout=0, thread_local=False)
        try:
            self._take_lock()
            self._identity = self._read_or_make_identity()
            self.data_id: str = self._identity["data_id"]
            self.versions = VersionStore(self.path / VERSIONS)
            inside = (self.path / name for name in (CHECKPOINTS, DISPLACED, SAMPLES, VERSIONS))
            for folder in (self.path, *inside, self.best.parent):
                for leftover in folder.glob(f"*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
        except filelock.Timeout:
            raise LockedError(
                f"The state folder {path} is locked by a running node. "
                "Give each node on one machine its own --project (project=...)."
            ) from None
        except OSError as error:
            self.close()
            raise UsageError(f"Cannot use {path} as the state folder: {error.strerror}.") from None
        except UsageError:
            self.close()
            raise

    @property
    def locked(self) -> bool:
        """Whether it is still ours to write to."""
        return self._lock.is_locked

    def close(self) -> None:
        if self._lock.is_locked:
            forks.release(self._lock_file)
            self._lock.release()

    def mend(self) -> bool:
        """Makes the folder again if it has been deleted or moved, and returns whether it had.

        Raises UsageError if another node has taken its place, and OSError if it cannot be made.
        """
        with contextlib.suppress(FileNotFoundError):
            if self._lock.is_locked and os.path.samestat((self.path / LOCK).stat(), self._lock_file):
                return False
        self.close()
        try:
            self._take_lock()
        except filelock.Timeout:
            raise UsageError(
                f"The state folder {self.shown} was deleted, and is now another node's."
            ) from None
        self._write_identity(self._identity)
        self.versions = VersionStore(self.path / VERSIONS)
        return True

    def note_key(self, fingerprint: str) -> bool:
        """Returns whether the folder was last used with another key."""
        last, self._identity["key"] = self._identity.get("key"), fingerprint
        if last != fingerprint:
            with contextlib.suppress(OSError):  # it serves only a warning
                self._write_identity(self._identity)
        return last not in (None, fingerprint)

    def note_process(self, process: str) -> None:
        """So that the row of a process that has just died is not taken for that of a copy of this folder."""
        if not self.was_used_by(process):
            self._identity["processes"] = [*self._processes(), process][-_REMEMBERED_PROCESSES:]
            with contextlib.suppress(OSError):
                self._write_identity(self._identity)

    def was_used_by(self, process: str) -> bool:
        return process in self._processes()

    def renew_identity(self) -> None:
        """For a folder that has been copied to another device."""
        self.data_id = self._identity["data_id"] = secrets.token_hex(8)
        with contextlib.suppress(OSError):
            self._write_identity(self._identity)

    def set_aside(self) -> Path | None:
        """Moves the run's files to `previous/<n>/`, and returns that folder if there were any."""
        models = (self.model, self.private, self.personal, self.peft, self.best)
        files = (*models, self.metrics, self.results_table, self.events, self.curves, self.result)
        folders = (self.path / name for name in (CHECKPOINTS, DISPLACED, VERSIONS))
        present = [path for path in (*folders, *files) if path.exists()]
        if not present:
            return None
        numbered = (self.path / PREVIOUS / str(number) for number in itertools.count(1))
        target = next(path for path in numbered if not path.exists())
        target.mkdir(parents=True)
        for path in present:
            path.rename(target / path.name)
        self.versions = VersionStore(self.path / VERSIONS)
        return target

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.checkpoints.save(checkpoint)

    def newest_checkpoint(self, on_damage: Callable[[Path, str], None]) -> Checkpoint | None:
        return self.checkpoints.newest(on_damage)

    def write_result(self, fields: dict[str, Any]) -> None:
        write_atomically(self.result, json.dumps({"format": FORMAT, **fields}, indent=2).encode() + b"\n")

    def read_result(self) -> dict[str, Any]:
        """Empty if there is none, or it is damaged."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self.result.read_bytes()))
        return {}

    def _processes(self) -> list[object]:
        found = self._identity.get("processes")
        return found if isinstance(found, list) else []

    def _take_lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock.acquire()
        self._lock_file = (self.path / LOCK).stat()
        forks.withhold(self._lock_file)

    def _read_or_make_identity(self) -> dict[str, Any]:
        """`data_id` names this device across restarts, and its data too unless the trainer names that."""
        try:
            fields = json.loads((self.path / IDENTITY).read_bytes())
            version = int(fields["format"])
            fields["data_id"] = str(fields["data_id"])[:32] if version <= FORMAT else ""
        except (FileNotFoundError, ValueError, KeyError, TypeError, OverflowError):
            version, fields = FORMAT, {"format": FORMAT, "data_id": secrets.token_hex(8)}
            self._write_identity(fields)
        if version > FORMAT:
            raise UsageError(f"The state folder {self.shown} is from a newer gossipfl. Upgrade to use it.")
        return dict(fields)

    def _write_identity(self, fields: dict[str, Any]) -> None:
        write_atomically(self.path / IDENTITY, json.dumps(fields).encode())


def model_file_at(path: Path) -> Path:
    """Wherever a model file may be named, so may the run's folder that holds it."""
    return path / MODEL if os.path.isdir(path) else path


def read_whole_model(path: Path) -> ModelFile:
    """A run's model, with the private tensors that lie beside it."""
    model, private = read_model(path), path.with_name(PRIVATE)
    if path.name != MODEL or not private.exists():
        return model
    return replace(model, tensors={**read_model(private).tensors, **model.tensors})
