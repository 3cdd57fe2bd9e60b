"""A large fleet's member table in brief: 34 bytes for each row, where the row itself takes about 500.

A row's digest says that a member is alive, and how much it has trained. It also has a checksum
of the fields that decisions depend on. A row is sent to a peer whose checksum differs; other figures follow a
few rows at a time.
"""

from __future__ import annotations

import zlib

import numpy as np

from gossipfl.errors import PeerError
from gossipfl.protocol import wire
from gossipfl.protocol.records import MAX_COUNT, Member
from gossipfl.weights.tensor_bytes import Array

# `beat` is the member's newest counter, and `row` the low bits of that in the sender's copy of its row.
DIGEST = np.dtype(
    [("key", "<u8"), ("beat", "<u8"), ("trained", "<u8"), ("checksum", "<u4"), ("row", "<u4"), ("age", "<u2")]
)
AGE_SECONDS = 0.01  # the unit of `age`, which reaches past the time after which rows are forgotten


def key_of(member_id: str) -> int:
    return int(member_id[-16:] or "0", 16)


def checksum_of(m: Member) -> int:
    """The row's checksum. Never 0, which stands for one that has not been computed."""
    status = (
        m.state,
        m.fresh,
        m.layout,
        m.lineage,
        m.history,
        m.statement,
        m.scoresheet,
        m.standby,
        m.idle,
        m.stalled,
        m.paused,
        m.pause_ordered,
        m.last_order,
        m.isolated,
        m.cut_off,
        m.links,
        m.relays,
        m.diverged,
        m.result,
        m.set_aside,
        m.weight > 0,
    )
    checksum = zlib.crc32(wire.encode((m.addresses, m.port, m.data_id, m.samples, status)))
    return checksum or 1


def read_digests(data: bytes) -> Array:
    if len(data) % DIGEST.itemsize:
        raise PeerError("its member table is cut short")
    digests = np.frombuffer(data, DIGEST)
    if len(digests) and max(digests["beat"].max(), digests["trained"].max()) > MAX_COUNT:
        raise PeerError("its member table holds a count past the limit")
    return digests
