"""What two nodes do when they meet.

`plan` depends only on the two rows swapped in the handshake, and swapping its arguments swaps TAKE and GIVE.
So both sides reach the same decision, once, while their training goes on.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Sequence

from gossipfl.protocol.records import Member, State

_BEHIND_AT_START = 0.05  # a node that has not begun loses nothing by taking a model that is this far ahead
_BEHIND_IN_RUN = 0.5  # a training node loses its own progress, so the two sides of a partition are averaged
_LAST_STEPS = 0.1  # of a round's work: more than its version usually misses
_FINAL = "it is the fleet's final model"


class Intent(Enum):
    """What follows a handshake, from our side."""

    NOTHING = "nothing"
    MIX = "mix"
    TAKE = "take"  # the peer's model, whole
    GIVE = "give"


@dataclass(frozen=True)
class Plan:
    """The outcome of a handshake."""

    intent: Intent
    reason: str = ""  # for TAKE: why, in words for the user


def plan(ours: Member, theirs: Member) -> Plan:
    if not ours.layout or ours.layout != theirs.layout or State.LEFT in (ours.state, theirs.state):
        return Plan(Intent.NOTHING)
    reason = _reason_to_take(ours, theirs)
    if reason:
        return Plan(Intent.TAKE, reason)
    if _reason_to_take(theirs, ours):
        return Plan(Intent.GIVE)
    both = (ours, theirs)
    if (
        ours.lineage == theirs.lineage
        and all(side.result is None and (side.mixes or side.state is State.FOLLOWING) for side in both)
        and any(side.mixes for side in both)
    ):
        return Plan(Intent.MIX)
    return Plan(Intent.NOTHING)


def may_move(ours: Member, same_lineage: Sequence[Member]) -> list[Member]:
    """Of rows in our lineage, a quick choice that includes all for which the plan is TAKE or GIVE."""
    return [
        theirs
        for theirs in same_lineage
        if ours.diverged
        or theirs.diverged
        or theirs.result != ours.result
        or (not ours.result and (_far_behind(ours, theirs) or _far_behind(theirs, ours)))
    ]


def dialler_share(dialler: Member, answerer: Member) -> float:
    """How far the dialling node moves towards the other."""
    a, b = (side.weight if side.mixes else 0.0 for side in (dialler, answerer))
    return b / (a + b)


def damping(share: float, dialler_limit: float, answerer_limit: float) -> float:
    """Scales both sides' pulls alike, so that the mean is kept and neither moves further than it may."""
    limits = ((dialler_limit, share), (answerer_limit, 1 - share))
    return min([1.0, *(limit / part for limit, part in limits if part)])


def leads(a: Member, b: Member) -> bool:
    """Of two nodes of different lineages, exactly one leads. The other takes its model, or merges with it."""
    if a.history.overrules(b.history) or b.history.overrules(a.history):
        return a.history.overrules(b.history)
    if a.lineage.start != b.lineage.start:
        return (a.lineage.supplied, a.work, a.lineage.start) > (b.lineage.supplied, b.work, b.lineage.start)

    def standing(side: Member, other: Member) -> tuple[float, int, str, int, bool]:
        """A few last steps of an earlier round do not outweigh the next one."""
        lineage = side.lineage
        last_steps = _LAST_STEPS * side.round_work if lineage.round < other.lineage.round else 0
        return side.work - last_steps, lineage.round, lineage.base, lineage.merges, lineage.supplied

    return standing(a, b) > standing(b, a)


def our_side_leads(ours: Member, theirs: Member, mixing: Sequence[Member]) -> bool:
    """Whether to put off taking a model of another start, as a node of ours leads it.

    A node between two sides that train alike would otherwise keep changing sides, and neither would win.
    """
    contested = (
        ours.lineage.start != theirs.lineage.start and not theirs.result and ours.state is not State.WAITING
    )
    return contested and any(leads(member, theirs) for member in mixing)


def leader(members: Sequence[Member]) -> Member:
    """The node whose lineage the others will come to share, and of its nodes the one with the most work."""
    best, *others = sorted(members, key=lambda member: (member.work, member.id), reverse=True)
    for member in others:
        if member.lineage != best.lineage and leads(member, best):
            best = member
    return best


def _reason_to_take(ours: Member, theirs: Member) -> str:
    if ours.lineage != theirs.lineage:
        if leads(ours, theirs) or (ours.state is State.FINISHED and theirs.result is None):
            return ""
        same_start = theirs.lineage.start == ours.lineage.start
        if theirs.history.overrules(ours.history):
            return "the fleet was rolled back" if same_start else "the fleet was started anew with --fresh"
        if same_start:
            return "the fleet has trained further"
        if theirs.lineage.supplied and not ours.lineage.supplied:
            return "it began from weights that the user supplied"
        return "models from different starts cannot be averaged"
    if ours.result and theirs.result:
        # A verdict on the model that we hold comes with the scores.
        return _FINAL if theirs.result > ours.result and theirs.result.models != ours.result.models else ""
    if theirs.result:
        return "" if _outgrown(theirs, ours) else _FINAL
    if ours.result:
        left_behind = _outgrown(ours, theirs) and ours.state is not State.FINISHED
        return "the fleet has trained on past this node's final model" if left_behind else ""
    if ours.diverged or theirs.diverged:
        return "this node's weights had run away" if theirs.mixes else ""
    return "this node is far behind" if _far_behind(ours, theirs) else ""


def _outgrown(finished: Member, member: Member) -> bool:
    """Runs with one seed share a lineage, and a short one that has finished must not end a longer one."""
    return member.work > finished.work + _LAST_STEPS * finished.round_work


def _far_behind(ours: Member, theirs: Member) -> bool:
    if not ours.isolated:
        return False
    lag = theirs.round_work - ours.round_work
    if ours.state is State.WAITING:
        return lag > _BEHIND_AT_START * theirs.round_work
    return lag > max(_BEHIND_IN_RUN * theirs.round_work, ours.samples)
