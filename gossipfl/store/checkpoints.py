"""Checkpoints: numbered safetensors files, of which the last two are kept.

Tensors are named `model/<name>`, `optimizer/<name>` and `local/<name>`. The rest is JSON in the metadata.
Both have a checksum. The newest is the one with the highest number, whatever the clock said.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator

import msgspec
import numpy as np

from gossipfl.errors import UsageError
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import Amount, Count
from gossipfl.store import release_1
from gossipfl.store.files import write_atomically
from gossipfl.store.tensor_file import read_header, read_tensor_file
from gossipfl.weights import tensor_bytes
from gossipfl.weights.layout import Layout
from gossipfl.weights.snapshot import OutlinedState, Snapshot
from gossipfl.weights.tensor_bytes import Tensors, under

FORMAT = 2
MAX_CHECKPOINT_BYTES = 32 * 2**30  # the largest model as float64, and seven times that in optimizer state
MAX_DAMAGED = 4  # files kept for a post-mortem; a failing SD card must not fill up with them
_KEPT = 2
_BAD_MEDIUM = (errno.EIO, errno.EBADMSG, getattr(errno, "EUCLEAN", errno.EIO))  # as file systems report it
_METADATA_KEY = "gossipfl_checkpoint"
_CHECKSUM_KEY = "gossipfl_checkpoint_crc32"  # of the JSON; a later format keeps its meaning or drops the key


@dataclass(frozen=True)
class Totals:
    """This device's share of a run, summed over its restarts."""

    samples_trained: Count = 0
    exchanges: Count = 0
    bytes_sent: Count = 0
    seconds: Amount = 0.0


@dataclass(frozen=True)
class Checkpoint:
    """All that a node needs to resume training."""

    layout: Layout
    provenance: Provenance
    totals: Totals
    snapshot: Snapshot
    migrated: bool = False  # from format 1


@dataclass(frozen=True)
class _Versioned:
    """A checkpoint's format alone, read first so that a newer one is refused by name."""

    format: Count


@dataclass(frozen=True)
class _Record(_Versioned):
    """The JSON in a checkpoint's metadata."""

    layout: Layout
    parcel: msgspec.Raw  # the provenance, in the terms of that format
    totals: Totals
    optimizer: str
    crc32: int
    local: str = ""

    def provenance(self) -> Provenance:
        if self.format < FORMAT:
            return release_1.migrate(msgspec.json.decode(self.parcel, type=release_1.Parcel))
        return msgspec.json.decode(self.parcel, type=Provenance)


def checkpoint_pieces(checkpoint: Checkpoint) -> Iterator[bytes]:
    snapshot = checkpoint.snapshot
    tensors = {f"model/{name}": array for name, array in snapshot.tensors.items()}
    tensors.update({f"optimizer/{name}": array for name, array in snapshot.optimizer.tensors.items()})
    tensors.update({f"local/{name}": array for name, array in snapshot.local.tensors.items()})
    outline, crc = snapshot.optimizer.outline, _crc(tensors)
    provenance = msgspec.Raw(msgspec.json.encode(checkpoint.provenance))
    record = _Record(
        FORMAT, checkpoint.layout, provenance, checkpoint.totals, outline, crc, snapshot.local.outline
    )
    text = msgspec.json.encode(record)
    return tensor_bytes.pieces(tensors, {_METADATA_KEY: text.decode(), _CHECKSUM_KEY: str(zlib.crc32(text))})


def parse_checkpoint(data: bytes) -> Checkpoint:
    """Raises UsageError for a newer format, which must be left alone, and ValueError for damage."""
    try:
        metadata = tensor_bytes.metadata(data)
        text = metadata[_METADATA_KEY]
        # Checked first, so that a flipped bit cannot pass for a newer format and block every start.
        if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != str(zlib.crc32(text.encode())):
            raise ValueError("its description is damaged")
        version = msgspec.json.decode(text, type=_Versioned).format
        if version > FORMAT:
            raise UsageError(f"it has format {version}, from a newer gossipfl; upgrade to use it")
        record = msgspec.json.decode(text, type=_Record)
        provenance = record.provenance()
    except (KeyError, RecursionError, msgspec.DecodeError):
        raise ValueError("its description is damaged") from None
    tensors = tensor_bytes.load(data)
    model, optimizer = under("model/", tensors), under("optimizer/", tensors)
    if _crc(tensors) != record.crc32 or not record.layout.fits(model):
        raise ValueError("its tensors are damaged")
    local = OutlinedState(record.local, under("local/", tensors))
    snapshot = Snapshot(model, OutlinedState(record.optimizer, optimizer), local)
    return Checkpoint(record.layout, provenance, record.totals, snapshot, migrated=version < FORMAT)


def is_checkpoint(data: bytes) -> bool:
    """Raises ValueError if `data` does not begin with a safetensors header."""
    return _METADATA_KEY in tensor_bytes.metadata(data)


def provenance_in(path: Path) -> Provenance | None:
    """Going by the checkpoint's header. None if that is damaged."""
    try:
        with path.open("rb") as file:
            text = tensor_bytes.metadata(read_header(file))[_METADATA_KEY]
        return msgspec.json.decode(text, type=_Record).provenance()
    except (KeyError, ValueError, RecursionError, msgspec.DecodeError):
        return None


def _crc(tensors: Tensors) -> int:
    crc = 0
    for name in sorted(tensors):
        array = tensors[name]
        crc = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), crc)
        crc = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, crc)
    return crc


class Checkpoints:
    """Saves, loads and prunes the checkpoints in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, checkpoint: Checkpoint) -> None:
        """Raises OSError, leaving the earlier checkpoints as they were."""
        pieces = checkpoint_pieces(checkpoint)
        header = next(pieces)
        too_long = len(header) > tensor_bytes.MAX_HEADER_BYTES
        if too_long or tensor_bytes.declared_size(header) > MAX_CHECKPOINT_BYTES:
            raise OSError(errno.EFBIG, "the checkpoint is past the limits, and could not be read again")
        self._folder.mkdir(exist_ok=True)
        earlier = self._numbered()
        number = earlier[-1][0] + 1 if earlier else 1
        write_atomically(self._folder / f"{number:06}.safetensors", itertools.chain([header], pieces))
        for _, path in earlier[: 1 - _KEPT]:
            path.unlink()

    def newest(self, on_damage: Callable[[Path, str], None]) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones are reported and set aside."""
        for _, path in reversed(self._numbered()):
            try:
                return parse_checkpoint(read_tensor_file(path, MAX_CHECKPOINT_BYTES))
            except OSError as error:
                if error.errno not in _BAD_MEDIUM:
                    raise UsageError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None
                on_damage(path, f"it cannot be read ({error.strerror})")
            except UsageError as error:
                raise UsageError(f"Cannot resume from {path}: {error}.") from None
            except ValueError as error:
                on_damage(path, str(error))
            self._set_aside(path)
        return None

    def newest_provenance(self) -> Provenance | None:
        """It reads only headers, and changes nothing. Raises OSError."""
        return next(filter(None, (provenance_in(path) for _, path in reversed(self._numbered()))), None)

    def _set_aside(self, path: Path) -> None:
        with contextlib.suppress(OSError):  # if it stays, it is passed over again, or pruned
            latest = path.replace(path.with_suffix(".damaged"))
            others = [other for _, other in self._numbered(".damaged") if other != latest]
            for other in others[: 1 - MAX_DAMAGED]:
                other.unlink()

    def _numbered(self, suffix: str = ".safetensors") -> list[tuple[int, Path]]:
        paths = (path for path in self._folder.glob(f"*{suffix}") if re.fullmatch("[0-9]+", path.stem))
        # Opening a pipe would wait for ever. One whose entry is unreadable counts, and is found damaged.
        return sorted(
            (int(path.stem), path) for path in paths if os.path.isfile(path) or not os.path.exists(path)
        )
