"""Keeps the listening socket and the state lock out of forked children.

A data loader's workers can outlive a killed node. If they held these, its restart would find the port
busy and the folder locked.
"""

from __future__ import annotations

import contextlib
import os

_withheld: set[tuple[int, int]] = set()


def withhold(file: os.stat_result) -> None:
    _withheld.add((file.st_dev, file.st_ino))


def release(file: os.stat_result) -> None:
    _withheld.discard((file.st_dev, file.st_ino))


def _drop_in_child() -> None:
    if not _withheld:
        return
    # Each descriptor is replaced, not closed, so that an object which still refers to it harms nothing.
    null = os.open(os.devnull, os.O_RDWR)
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                file = os.fstat(descriptor)
                if (file.st_dev, file.st_ino) in _withheld:
                    os.dup2(null, descriptor, inheritable=False)
    os.close(null)
    _withheld.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_in_child)
