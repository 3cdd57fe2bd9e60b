"""The state folder `<project>/<name>/`: what lies in it, and the lock that gives it to one node."""

from __future__ import annotations

import contextlib
import itertools
import json
import secrets
from pathlib import Path
from typing import Any

import filelock

from gossipfl.errors import UsageError
from gossipfl.protocol.records import Lineage
from gossipfl.store import forks
from gossipfl.store.checkpoints import Checkpoints
from gossipfl.store.files import PARTIAL_SUFFIX, write_atomically

FORMAT = 1
_CHECKPOINTS = "checkpoints"
_DISPLACED = "displaced"


class StateFolder:
    def __init__(self, path: Path) -> None:
        """Makes the folder if need be and locks it."""
        self.shown = path  # as the user wrote it
        self.path = path.absolute()  # the program may change its working directory later
        self.model = self.path / "model.safetensors"
        self.best = self.path / "weights" / "best.pt"  # a detector, for Ultralytics' own commands
        self.metrics = self.path / "metrics.csv"
        self.result = self.path / "result.json"
        self.checkpoints = Checkpoints(self.path / _CHECKPOINTS)
        self._lock = filelock.FileLock(self.path / "lock", timeout=0, thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._lock_file = (self.path / "lock").stat()
            forks.withhold(self._lock_file)
            self.data_id = self._read_or_make_identity()
            for folder in (self.path, self.path / _CHECKPOINTS, self.path / _DISPLACED, self.best.parent):
                for leftover in folder.glob(f"*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
        except filelock.Timeout:
            raise UsageError(
                f"The state folder {path} is locked by a running node. "
                "Give each node on one machine its own --project."
            ) from None
        except OSError as error:
            self.close()
            raise UsageError(f"Cannot use {path} as the state folder: {error.strerror}.") from None
        except UsageError:
            self.close()
            raise

    def close(self) -> None:
        if self._lock.is_locked:
            forks.release(self._lock_file)
            self._lock.release()

    def set_aside(self) -> Path | None:
        """Moves the run's files to `previous/<n>/`, and returns that folder if there were any."""
        files = (self.model, self.best, self.metrics, self.result)
        present = [
            path for path in (self.path / _CHECKPOINTS, self.path / _DISPLACED, *files) if path.exists()
        ]
        if not present:
            return None
        numbered = (self.path / "previous" / str(number) for number in itertools.count(1))
        target = next(path for path in numbered if not path.exists())
        target.mkdir(parents=True)
        for path in present:
            path.rename(target / path.name)
        return target

    def keep_displaced(self, lineage: Lineage, model: bytes) -> Path:
        path = self.path / _DISPLACED / f"generation{lineage.generation}-{lineage.start}.safetensors"
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, model)
        return path

    def write_result(self, fields: dict[str, Any]) -> None:
        write_atomically(self.result, json.dumps({"format": FORMAT, **fields}, indent=2).encode() + b"\n")

    def read_result(self) -> dict[str, Any]:
        """Empty if there is none, or it is damaged."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self.result.read_bytes()))
        return {}

    def _read_or_make_identity(self) -> str:
        """A name for this device's data that outlasts restarts, so that they do not enlarge the budget."""
        path = self.path / "folder.json"
        try:
            fields = json.loads(path.read_bytes())
            version = int(fields["format"])
            data_id = str(fields["data_id"])[:32] if version <= FORMAT else ""
        except (FileNotFoundError, ValueError, KeyError, TypeError, OverflowError):
            version, data_id = FORMAT, secrets.token_hex(8)
            write_atomically(path, json.dumps({"format": version, "data_id": data_id}).encode())
        if version > FORMAT:
            raise UsageError(f"The state folder {self.shown} is from a newer gossipfl. Upgrade to use it.")
        return data_id
