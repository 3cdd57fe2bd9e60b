"""Named arrays to safetensors bytes and back. Every tensor that is stored or sent passes through here."""

from __future__ import annotations

import json
import re
from typing import Any, Dict, Iterator, Mapping, Optional, Tuple, TypeVar

import msgspec
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError
from typing_extensions import Annotated

Array = Any  # np.ndarray takes type parameters only from Python 3.9 on
Tensors = Dict[str, Array]
T = TypeVar("T")

MAX_HEADER_BYTES = 16 * 2**20
LEAD_BYTES = 256  # enough to tell what kind of data this is
# Protocols 2 to 5, torch.save's zip of pickles, and a dict, a list or an object in protocols 0 and 1.
_PICKLE = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04|\([dl]p\d|[}\]]q[\0\1]|c[\w.]{1,99}\n\w{1,99}\n[pq]")


def is_pickle(data: bytes) -> bool:
    """For naming what has been refused. It goes by the first bytes, which sound data may share."""
    return bool(_PICKLE.match(data))


def dump(tensors: Mapping[str, Array], metadata: dict[str, str] | None = None) -> bytes:
    return b"".join(pieces(tensors, metadata))


def pieces(tensors: Mapping[str, Array], metadata: dict[str, str] | None) -> Iterator[bytes]:
    """A safetensors document, in pieces that copy nothing.

    The library's writer would hold two more copies of everything in memory, or write the file itself, which
    reports no error number for a full disk. Some releases also scramble arrays that are not contiguous.
    """
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    arrays, start = [], 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):  # keeps each one aligned
        array = np.require(tensors[name], tensors[name].dtype.newbyteorder("<"), requirements="C")
        kind = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [start, start + array.nbytes]}
        arrays.append(array.reshape(-1).view(np.uint8).data)
        start += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    yield from arrays


def load(data: bytes) -> Tensors:
    """Raises ValueError for anything but a whole safetensors document of real numbers."""
    header_end(data)
    try:
        tensors = safetensors.numpy.load(data)
    except SafetensorError as error:
        raise ValueError(f"it is cut short or damaged ({error!s:.200})") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it holds a type that NumPy lacks ({error}); save it as float32") from None
    if any(array.dtype.kind not in "fiub" for array in tensors.values()):
        raise ValueError("it holds numbers that are not real; save it as float32")
    return tensors


def under(prefix: str, tensors: Tensors) -> Tensors:
    """Those whose names have the prefix, named without it."""
    return {name[len(prefix) :]: array for name, array in tensors.items() if str(name).startswith(prefix)}


def metadata(data: bytes) -> dict[str, str]:
    return _header(data, _Header).metadata or {}


def declared_size(data: bytes) -> int:
    """Of the whole document, going by its header, which is all that `data` need hold."""
    entries = _header(data, Dict[str, Optional[_Entry]]).values()
    return header_end(data) + max((entry.data_offsets[1] for entry in entries if entry), default=0)


def spans(data: bytes) -> dict[str, tuple[int, int]]:
    """Where each tensor's bytes lie in the document, in that order. `data` need hold only the header."""
    entries, start = _header(data, Dict[str, Optional[_Entry]]), header_end(data)
    offsets = sorted((entry.data_offsets, name) for name, entry in entries.items() if entry)
    return {name: (start + first, start + end) for (first, end), name in offsets if end > first}


def header_end(data: bytes) -> int:
    """`data` need hold only the first LEAD_BYTES."""
    size, opens = int.from_bytes(data[:8], "little"), data[8:9] == b"{"
    if size <= MAX_HEADER_BYTES and opens:
        return 8 + size
    if is_pickle(data):
        raise ValueError("it is a pickle, which gossipfl never loads; save it with safetensors")
    if opens and size < 2**32:
        raise ValueError(f"its header has {size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    raise ValueError("it is not in safetensors format")


class _Header(msgspec.Struct, rename={"metadata": "__metadata__"}):
    """The metadata of a safetensors header."""

    metadata: Optional[Dict[str, str]] = None


class _Entry(msgspec.Struct):
    """One tensor in a safetensors header."""

    data_offsets: Tuple[int, Annotated[int, msgspec.Meta(ge=0, le=2**62)]] = (0, 0)


def _header(data: bytes, kind: type[T]) -> T:
    """Only the parts that `kind` names are built, so the rest costs no memory."""
    end = header_end(data)
    if len(data) < end:
        raise ValueError("it is cut short, within its header")
    try:
        return msgspec.json.decode(data[8:end], type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise ValueError("its header is damaged") from None
