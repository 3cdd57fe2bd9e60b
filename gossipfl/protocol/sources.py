"""Whose model is the fleet's, for someone who wants a copy."""

from __future__ import annotations

from collections import Counter
from typing import Sequence

from gossipfl.protocol.handshake import Intent, leader, plan
from gossipfl.protocol.records import Member, State

_MAX_AVERAGED = 16


def sources(live: Sequence[Member]) -> list[Member]:
    """The holders of the result if there is one, or else of the leading lineage; the best first.

    Where layouts differ, the commonest is the fleet's.
    """
    holders = [member for member in live if member.layout and member.state is not State.LEFT]
    faulty = {peer for member in holders for peer in member.set_aside}
    holders = [each for each in holders if not each.diverged and each.id not in faulty] or holders
    if not holders:
        return []
    counts = Counter(member.layout for member in holders)
    holders.sort(key=lambda member: (member.work, member.id), reverse=True)
    best = leader([member for member in holders if counts[member.layout] == max(counts.values())])
    same_lineage = [
        member for member in holders if (member.layout, member.lineage) == (best.layout, best.lineage)
    ]
    results = [
        each.result
        for each in same_lineage
        if each.result and (best.result or plan(best, each).intent is Intent.TAKE)
    ]
    return [member for member in same_lineage if member.result == max(results, default=None)]


def current_holders(live: Sequence[Member]) -> list[Member]:
    """The nodes whose model.safetensors is the fleet's current version; the best first.

    One that has been away keeps its old file until the round ends, so the commonest number counts.
    """
    leading = sources(live)
    history = [each for each in live if leading and each.history.id == leading[0].history.id]
    judged = [each for each in leading if each.result and each.result.votes]
    counts = Counter(each.version for each in judged or [*leading, *history] if each.version)
    number = max(counts, key=lambda each: (counts[each], each), default=None)
    return list({each.id: each for each in (*leading, *history) if each.version == number}.values())


def serves_versions(holders: Sequence[Member]) -> bool:
    """A fleet that goes from round to round is asked for its current version, not for a model in training."""
    return any(each.standby for each in holders)


def to_average(live: Sequence[Member]) -> list[Member]:
    """The nodes whose mean is the fleet's model in mid-round. One node's own leans towards its classes."""
    equals = [member for member in sources(live) if member.mixes and not member.result]
    return sorted(equals, key=lambda member: member.weight, reverse=True)[:_MAX_AVERAGED]
