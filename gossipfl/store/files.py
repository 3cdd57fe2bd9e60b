"""Reading and writing small things on disk."""

from __future__ import annotations

import contextlib
import os
import secrets
from pathlib import Path
from typing import Iterable

PARTIAL_SUFFIX = ".partial"


def write_atomically(
    path: Path, data: bytes | Iterable[bytes], *, mode: int = 0o666, replace: bool = True
) -> None:
    """A power cut leaves the old file or the new one, never a part.

    With `replace` off, raises FileExistsError if another process got there first.
    """
    # Not the process id: threads share it, and so do containers that share a volume.
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    # The rename is durable only once the folder is; some file systems cannot sync one.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def decode_text(data: bytes) -> str:
    """Text as editors and shells save it: UTF-8, UTF-16 from PowerShell, or a Windows code page."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
