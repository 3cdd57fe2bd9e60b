"""Keys as text.

The fleet key is `gfl1-`, then 160 random bits and a 40-bit checksum in base 32. A device key is `gfld1-`,
then its fields as msgpack and the same checksum.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import re
import secrets
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any, Tuple, Union

import platformdirs

from gossipfl.errors import UsageError
from gossipfl.protocol import wire
from gossipfl.store.files import decode_text, write_atomically

_PREFIX = "gfl1-"
_SECRET_BYTES = 20
_DEVICE_PREFIX = "gfld1-"
_CHECKSUM_BYTES = 5
_SEED_BYTES, _SIGNATURE_BYTES = 32, 64
_DEVICE_FIELDS: Any = Tuple[str, str, bytes, bytes, bytes, bytes]
MAX_KEY_FILE_BYTES = 8192
ANY_KEY = re.compile(r"gfld?\d+-[a-z0-9]{16,}", re.IGNORECASE)


@dataclass(frozen=True)
class Key:
    """The secret that all nodes of a fleet share."""

    secret: bytes = field(repr=False)

    @property
    def text(self) -> str:
        return _PREFIX + _encode(self.secret)


@dataclass(frozen=True)
class DeviceKey:
    """One device's membership of a fleet. The fleet key cannot be derived from it."""

    name: str
    fingerprint: str  # of the fleet key
    root: bytes = field(repr=False)  # the authority's certificate, as DER
    certificate: bytes = field(repr=False)
    seed: bytes = field(repr=False)  # the device's private key
    permit: bytes = field(repr=False)  # the authority's signature of the name and the public key

    @property
    def text(self) -> str:
        return _DEVICE_PREFIX + _encode(wire.encode(astuple(self)))


AnyKey = Union[Key, DeviceKey]


def new_key() -> Key:
    return Key(secrets.token_bytes(_SECRET_BYTES))


def parse_key(text: str, origin: str) -> AnyKey:
    """`origin` names where the text came from. No message repeats the text: it may be most of a key."""
    text = re.sub(r"^(export\s+)?gossipfl_key=", "", text.strip().lower()).strip("'\"")
    if text.startswith(_DEVICE_PREFIX):
        return _parse_device_key(re.sub(r"\s", "", text), origin)  # mail and terminals wrap a long line
    if re.match(r"gfld?\d+-", text) and not text.startswith(_PREFIX):
        raise UsageError(f"The key in {origin} is from a newer gossipfl. Upgrade this one.")
    if not text.startswith(_PREFIX):
        raise UsageError(f"{origin} holds no fleet key. Keys are generated, not chosen: run `gossipfl key`.")
    with contextlib.suppress(ValueError):
        key = Key(_decode(text[len(_PREFIX) :]))
        if key.text == text and len(key.secret) == _SECRET_BYTES:
            return key
    raise UsageError(f"The key in {origin} has a typo or is cut short. Copy it again from `gossipfl key`.")


def _parse_device_key(text: str, origin: str) -> DeviceKey:
    with contextlib.suppress(ValueError):
        key = DeviceKey(*wire.decode(_decode(text[len(_DEVICE_PREFIX) :]), _DEVICE_FIELDS))
        if key.text == text and (len(key.seed), len(key.permit)) == (_SEED_BYTES, _SIGNATURE_BYTES):
            return key
    raise UsageError(
        f"The device key in {origin} has a typo or is cut short. Copy it again from `gossipfl invite`."
    )


def _encode(data: bytes) -> str:
    return (
        base64.b32encode(data + hashlib.sha256(data).digest()[:_CHECKSUM_BYTES]).decode().lower().rstrip("=")
    )


def _decode(text: str) -> bytes:
    return base64.b32decode(text.upper() + "=" * (-len(text) % 8))[:-_CHECKSUM_BYTES]


def default_key_file() -> Path:
    return platformdirs.user_config_path("gossipfl") / "key"


def read_key(path: Path) -> AnyKey:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_KEY_FILE_BYTES + 1)
    except OSError as error:
        if ANY_KEY.search(str(path)):
            raise UsageError("The key file's name is itself a key. Put it in GOSSIPFL_KEY instead.") from None
        raise UsageError(f"Cannot read the key file {path}: {error.strerror}.") from None
    if len(data) > MAX_KEY_FILE_BYTES:
        raise UsageError(f"The key file {path} is over {MAX_KEY_FILE_BYTES:,} bytes. A key is one line.")
    lines = (line for line in decode_text(data, path).splitlines() if not line.lstrip().startswith("#"))
    return parse_key("\n".join(lines), str(path))


def read_or_make_key(path: Path) -> tuple[AnyKey, bool]:
    """Returns the key in `path`, and whether this call made it."""
    key = new_key()
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, f"{key.text}\n".encode(), mode=0o600, replace=False)
            return key, True
    except FileExistsError:
        pass  # a node started at the same moment made it
    except OSError as error:
        raise UsageError(f"Cannot write the key file {path}: {error.strerror}. Set GOSSIPFL_KEY.") from None
    return read_key(path), False
