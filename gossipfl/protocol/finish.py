"""How a run ends: whom a node waits for, and who publishes the result."""

from __future__ import annotations

from typing import Sequence

from gossipfl.protocol.handshake import Action, plan
from gossipfl.protocol.records import Member, State

_EXCHANGES_PER_NEIGHBOUR = 4
_GRACE = 0.05


def awaited(ours: Member, live: Sequence[Member]) -> list[Member]:
    """The nodes that train with us, or are about to."""
    return [
        member
        for member in live
        if member.state is State.STARTING
        or (member.layout == ours.layout and member.state in (State.WAITING, State.TRAINING))
    ]


def should_follow(work_at_our_end: int, work_now: int) -> bool:
    """Nodes that end at about the same time all keep their weight; copying the last would waste the rest."""
    return work_now - work_at_our_end > _GRACE * work_now


def publisher(ours: Member, peers: Sequence[Member]) -> Member:
    """The lowest id, among the nodes whose models hold the most: a follower's is only a copy."""
    candidates = [ours, *(member for member in peers if member.lineage == ours.lineage)]
    return min(candidates, key=lambda member: (not member.mixes, member.samples == 0, member.id))


def closing_exchanges(neighbours: int) -> int:
    """How often the publisher mixes, after all training has ended, before it publishes."""
    return _EXCHANGES_PER_NEIGHBOUR * neighbours


def lacking_result(ours: Member, live: Sequence[Member]) -> list[Member]:
    """The nodes for which a finished node stays a little longer."""
    return [
        m for m in live if m.state is State.STARTING or plan(ours, m).action in (Action.GIVE, Action.TAKE)
    ]


def agreeing(ours: Member, everyone: Sequence[Member]) -> list[Member]:
    return [member for member in everyone if ours.result and member.result == ours.result]
