"""Connects the workers through hivemind's DHT, and names its codecs."""

from __future__ import annotations

import time

import bitsandbytes.functional  # noqa: F401 - or the blockwise codec would import it during a timed round
import hivemind
from hivemind import compression

from benchmarks.workers.channel import Channel

CODECS = {
    "none": compression.NoCompression,
    "uniform": compression.Uniform8BitQuantization,
    "quantile": compression.Quantile8BitQuantization,
    "blockwise": compression.BlockwiseQuantization,
}
INTRODUCTION_DEADLINE_SECONDS = 120


def join_swarm(channel: Channel) -> hivemind.DHT:
    """hivemind has no discovery, so the first worker leaves its address in a file for the others."""
    note = channel.folder.parent / "first-peer"
    deadline = time.monotonic() + INTRODUCTION_DEADLINE_SECONDS
    while channel.rank > 0 and not note.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    dht = hivemind.DHT(
        initial_peers=[note.read_text()] if channel.rank > 0 else None,
        host_maddrs=[f"/ip4/{channel.address}/tcp/0"],
        nat_port_map=False,
        auto_nat=False,
        start=True,
    )
    if channel.rank == 0:
        draft = note.with_suffix(".draft")
        draft.write_text(str(dht.get_visible_maddrs()[0]))
        draft.rename(note)
    return dht
