"""Starting a fleet anew."""

from __future__ import annotations

from typing import Sequence

from gossipfl.protocol.records import Member

FRESH_SECONDS = 120.0  # nodes started with --fresh within this time of each other count as started together


def fresh_generation(ours: Member, peers: Sequence[Member]) -> int:
    """The generation for a node started with --fresh: above every one that was not itself just begun."""
    begun = {ours.lineage, *(member.lineage for member in peers if member.fresh)}
    old = [member.lineage.generation for member in peers if member.lineage not in begun]
    return max([ours.lineage.generation, *(generation + 1 for generation in old)])
