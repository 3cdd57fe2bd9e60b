"""`versions/`: each version as a model file, beside a JSON record of the same name.

The private tensors that went with a version on this device are in a model file of their own, never served.
"""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Collection

import msgspec

from gossipfl.errors import UsageError
from gossipfl.protocol.records import Count, Id
from gossipfl.protocol.versions import Version
from gossipfl.store.files import write_atomically
from gossipfl.store.model_file import MAX_MODEL_BYTES, read_model_bytes
from gossipfl.store.tensor_file import read_tensor_file

FORMAT = 1
MAX_BYTES = 2 * 2**30  # of the earlier versions together. The latest of them stays whatever its size.
_ANNOUNCED = "announced.json"
_NAME = r"[0-9]+-[0-9a-f]{12}"


class _Versioned(msgspec.Struct):
    """A record's format alone, read first so that a newer one is refused by name."""

    format: Count


class _Record(_Versioned):
    """A version's JSON file."""

    order: Count  # in which this device came to know them
    version: Version


class _Announced(_Versioned):
    """The last result for which all was done, including --on-version."""

    published: Id
    current: Id


class VersionStore:
    """One thread at a time may write. Any other may read meanwhile, as the tables are replaced whole."""

    def __init__(self, folder: Path) -> None:
        """Passes over damaged records. Raises UsageError for a newer format."""
        self.folder = folder
        self._records: dict[str, _Record] = {}
        self._files: dict[str, Path] = {}
        files = {path.stem[-12:]: path for path in self._named(".safetensors")}
        for path in self._named(".json"):
            try:
                data = path.read_bytes()
                newer = msgspec.json.decode(data, type=_Versioned).format > FORMAT
                record = None if newer else msgspec.json.decode(data, type=_Record)
            except (OSError, ValueError, RecursionError, msgspec.DecodeError):
                continue
            if record is None:
                raise UsageError(f"{path} is from a newer gossipfl. Upgrade to use it.")
            self._records[record.version.sha256] = record
        self._records = dict(sorted(self._records.items(), key=lambda each: each[1].order))
        self._files = {sha256: files[sha256[:12]] for sha256 in self._records if sha256[:12] in files}

    def versions(self) -> list[Version]:
        """The oldest first."""
        return [record.version for record in self._records.values()]

    def get(self, sha256: str) -> Version | None:
        record = self._records.get(sha256)
        return record.version if record else None

    def path(self, sha256: str) -> Path | None:
        """Of the model, if this device has it."""
        return self._files.get(sha256)

    def read(self, sha256: str) -> bytes:
        """Empty if the model is absent or damaged, and then it no longer counts as stored."""
        if (path := self.path(sha256)) and (data := read_model_bytes(path, sha256)):
            return data
        self._files = {key: path for key, path in self._files.items() if key != sha256}
        return b""

    def add(self, version: Version, data: bytes = b"") -> None:
        """Writes or updates its record, and its model if that is given and absent. Raises OSError."""
        sha256, old = version.sha256, self._records.get(version.sha256)
        stem, model = self._stem(version), self._files.get(sha256)
        self.folder.mkdir(exist_ok=True)
        if not (old and old.version == version and stem.with_suffix(".json").exists()):
            order = old.order if old else max((each.order for each in self._records.values()), default=0) + 1
            record = _Record(FORMAT, order, version)
            write_atomically(stem.with_suffix(".json"), msgspec.json.encode(record))
            self._records = {**self._records, sha256: record}
        if model and model.exists():
            self._files = {**self._files, sha256: model.replace(stem.with_suffix(".safetensors"))}
        elif data:
            try:
                write_atomically(stem.with_suffix(".safetensors"), data)
            except OSError:
                if not old:  # or a full disk would list a version that no device has
                    self.remove(sha256)
                raise
            self._files = {**self._files, sha256: stem.with_suffix(".safetensors")}
        if old and old.version.number != version.number:
            self._stem(old.version).with_suffix(".json").unlink(missing_ok=True)

    def read_private(self, sha256: str) -> bytes:
        """Empty if this device has none for that version."""
        with contextlib.suppress(OSError, ValueError):
            return read_tensor_file(self.private_path(sha256), MAX_MODEL_BYTES)
        return b""

    def add_private(self, sha256: str, data: bytes) -> None:
        """Only for a version that is known, so that they are removed with it. Raises OSError."""
        if data and self.get(sha256) and data != self.read_private(sha256):
            write_atomically(self.private_path(sha256), data)

    def private_path(self, sha256: str) -> Path:
        """It lacks the version's number, which may change."""
        return self.folder / f"private-{sha256[:12]}.safetensors"

    def remove(self, sha256: str) -> None:
        self.private_path(sha256).unlink(missing_ok=True)
        for suffix in (".safetensors", ".json"):
            for path in self._named(suffix):
                if path.stem.endswith(sha256[:12]):
                    path.unlink(missing_ok=True)
        self._files = {key: path for key, path in self._files.items() if key != sha256}
        self._records = {key: record for key, record in self._records.items() if key != sha256}

    def prune(self, keep: int, current: str, needed: Collection[str]) -> list[Version]:
        """Leaves `keep` beside the current one, and all that are `needed`. Returns those that it removed.

        Versions that were never current get at most half of the places, or they could push out all others.
        """
        removed: list[Version] = []
        while True:
            earlier = [each for each in self.versions() if each.sha256 != current]
            spare = [each for each in earlier if each.sha256 not in needed]
            files = (path_of(each.sha256) for each in earlier for path_of in (self.path, self.private_path))
            size = sum(path.stat().st_size for path in files if path and path.exists())
            if not spare or len(earlier) == 1 or (len(earlier) <= keep and size <= MAX_BYTES):
                return removed
            unused = [each for each in spare if each.held_back or each.kept]
            removed.append(unused[0] if len(unused) > max(keep / 2, 1) else spare[0])
            self.remove(removed[-1].sha256)

    def announced(self) -> tuple[str, str] | None:
        """The published and the current version of the last result for which all was done."""
        try:
            found = msgspec.json.decode((self.folder / _ANNOUNCED).read_bytes(), type=_Announced)
        except (OSError, ValueError, RecursionError, msgspec.DecodeError):
            return None
        return found.published, found.current

    def mark_announced(self, published: str, current: str) -> None:
        with contextlib.suppress(OSError):  # it is then announced once more
            write_atomically(
                self.folder / _ANNOUNCED, msgspec.json.encode(_Announced(FORMAT, published, current))
            )

    def _stem(self, version: Version) -> Path:
        return self.folder / f"{version.number:06}-{version.sha256[:12]}"

    def _named(self, suffix: str) -> list[Path]:
        paths = sorted(self.folder.glob(f"*{suffix}"))
        return [path for path in paths if re.fullmatch(_NAME, path.stem) and path.is_file()]
