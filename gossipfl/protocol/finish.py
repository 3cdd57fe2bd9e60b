"""How a run ends: whom a node waits for, and who publishes the result."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from msgspec.structs import replace

from gossipfl.protocol.handshake import Intent, plan
from gossipfl.protocol.records import WILL_TRAIN, Member, State

COOLING_SECONDS = (
    300.0  # the longest that a fleet waits with no one training, for a node that heat has paused
)
EXCHANGES_PER_NEIGHBOUR = 4
_LEAST_PER_LINK = 2
_GRACE = 0.05
_ENDED = (State.FINISHING, State.FOLLOWING)


def awaited(ours: Member, live: Sequence[Member]) -> list[Member]:
    """The nodes that train with us, or are about to. One that waits for absent nodes is not about to."""

    def about_to_train(member: Member) -> bool:
        return member.state in (State.STARTING, State.WAITING) and member.wait_for <= len(live) + 1

    alike = [member for member in live if member.layout in ("", ours.layout) and not member.stalled]
    return [member for member in alike if member.state is State.TRAINING or about_to_train(member)]


def cooling(ours: Member, peers: Sequence[Member]) -> list[Member]:
    """The paused nodes that have work left. Once a budget is spent, the others have done it for them."""
    return [member for member in peers if member.paused and ours.progress < 1]


def someone_ended(ours: Member, peers: Sequence[Member]) -> bool:
    """A node with no data must not take a trainer's reboot or pause for the end of the run."""
    ended = (member for member in (ours, *peers) if member.state in _ENDED and not member.paused)
    return ours.progress >= 1 or any(member.samples for member in ended)


def training_again(ours: Member, peers: Sequence[Member]) -> bool:
    """Whether the fleet has moved on from the result that we stay with."""
    returning = replace(ours, state=State.WAITING)
    trainers = [member for member in peers if member.state in WILL_TRAIN and not member.result]
    return any(plan(returning, member).intent is Intent.TAKE for member in trainers)


def yet_to_join(ours: Member, live: Sequence[Member]) -> list[Member]:
    """The nodes that stay for new rounds, and are not in ours yet. One with no model is reading its data."""

    def outside(member: Member) -> bool:
        with_us = (member.layout, member.lineage) == (ours.layout, ours.lineage)
        return (
            member.lineage.start == ours.lineage.start and not with_us and member.state is not State.TRAINING
        )

    return [
        member for member in live if member.state is State.STARTING or (member.standby and outside(member))
    ]


def scorers(same_lineage: Sequence[Member]) -> list[Member]:
    """The nodes whose scores a verdict waits for."""
    return [each for each in same_lineage if each.evaluates and not each.stalled]


def should_follow(work_at_our_end: int, work_now: int) -> bool:
    """Nodes that end at about the same time all keep their weight; copying the last would waste the rest."""
    return work_now - work_at_our_end > _GRACE * work_now


def work_shared(exchanges: int, neighbours: int) -> bool:
    """Whether a node that has mixed this often since its training ended may follow without losing work."""
    return exchanges >= min(neighbours, 2) * neighbours


def publisher(ours: Member, peers: Sequence[Member]) -> Member:
    """The lowest id, among the nodes whose models hold the most: a follower's is only a copy.

    A node publishes once. If we have not taken its result, that is because we have trained on past it.
    """
    same_lineage = (member for member in peers if member.lineage == ours.lineage)
    candidates = [
        ours,
        *(member for member in same_lineage if not (member.paused or member.result or member.stalled)),
    ]
    return min(candidates, key=lambda member: (not member.mixes, member.samples == 0, member.id))


def closing_exchanges(neighbours: int, depth: int = 1, *, work_missing: bool = False) -> int:
    """How often the publisher mixes after all training has ended: more, while it lacks a node's work."""
    return max(EXCHANGES_PER_NEIGHBOUR * (4 if work_missing else 1), exchanges_per_link(depth)) * neighbours


def exchanges_per_link(depth: int) -> int:
    """The least that every link carries by then, however slow it is.

    Along a chain of `depth` links, work diffuses in a time that grows with its square.
    """
    return max(_LEAST_PER_LINK, 2 * depth**2 - 1)


def lacking_result(ours: Member, live: Iterable[Member]) -> Iterator[Member]:
    """The nodes for which a finished node stays a little longer: they need its result, or may make one."""

    def unsettled(member: Member) -> bool:
        onward = member.lineage.start == ours.lineage.start and member.lineage.round > ours.lineage.round
        concluding = member.layout == ours.layout and member.state in _ENDED and not (member.result or onward)
        moving = plan(ours, member).intent in (Intent.GIVE, Intent.TAKE)
        same_model = ours.result and member.result and member.result.models == ours.result.models
        judging = bool(same_model) and member.lineage == ours.lineage and member.result != ours.result
        reopening = member.reopens and member.lineage == ours.lineage and not ours.reopens
        due = concluding or moving or judging or reopening
        return member.state is State.STARTING or (due and not member.stalled)

    return filter(unsettled, () if ours.state is State.LEFT else live)


def agreeing(ours: Member, everyone: Sequence[Member]) -> list[Member]:
    return [m for m in everyone if ours.result and m.result and m.result.sha256 == ours.result.sha256]
