"""Recent events: changes between two refreshes of the rows, and the nodes' own warnings and journals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

from gossipfl.observe.dashboard.history import NodeHistory
from gossipfl.observe.logs import printable
from gossipfl.observe.notices import MILESTONES
from gossipfl.observe.observed_node import DEAD, ObservedNode
from gossipfl.protocol.activity import Activity, Notice
from gossipfl.protocol.members import DEAD_SECONDS
from gossipfl.protocol.records import Member, State

MAX_EVENTS = 100
_MERGE_SECONDS = 30.0  # equal events on several nodes within this time become one
_FROM_ROWS = ("peer lost", "too hot", "cooled down", "finished")
_LOST = "It stopped answering, with no goodbye."
_MAX_NAMED = 64
_PERSISTENT_REFRESHES = 4  # one slow answer is no event


@dataclass
class Event:
    """One line of the page's event list. It may cover several nodes."""

    at: float
    level: str  # info, warn or bad
    what: str
    detail: str
    nodes: list[str]


class Events:
    """Derives events from successive rows, and keeps the latest."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._rows: dict[str, ObservedNode] = {}  # at the last refresh
        self._finished: dict[str, tuple[str, str]] = {}  # each process's last result
        self._journal_counts: dict[str, int] = {}  # of the events that are taken, by process
        self._first_seen: dict[str, float] = {}
        self._problems: dict[str, int] = {}  # and for how many refreshes each has lasted

    def latest_first(self) -> list[Event]:
        return self._events[::-1]

    def update(
        self,
        now: float,
        rows: dict[str, ObservedNode],
        problems: Sequence[str],
        histories: Mapping[str, NodeHistory],
    ) -> None:
        by_id = {row.member.id: row for row in self._rows.values()}
        for name, row in rows.items():
            before = by_id.get(row.member.id)
            self._first_seen.setdefault(row.member.id, now)
            if row.member.id in histories:
                self._journal_events(name, row.member, histories[row.member.id])
            if before is None and row.live:
                uptime = row.member.activity.seconds if row.member.activity else 0
                what = "restarted" if name in self._rows else "joined"
                self._add(now - row.silent_seconds - uptime, "info", what, "", name)
            self._state_events(now, name, before, row)
            self._warning_events(now, name, before, row)
        self._problems = {problem: self._problems.get(problem, 0) + 1 for problem in problems}
        for problem, refreshes in self._problems.items():
            if refreshes == _PERSISTENT_REFRESHES:
                self._add(now, "warn", "not reached", printable(problem), "")
        self._rows, present = rows, {row.member.id for row in rows.values()}
        self._finished = {key: models for key, models in self._finished.items() if key in present}
        self._first_seen = {key: at for key, at in self._first_seen.items() if key in present}
        self._journal_counts = {key: count for key, count in self._journal_counts.items() if key in present}

    def _journal_events(self, name: str, member: Member, history: NodeHistory) -> None:
        """What rows tell too is taken only from before we saw them."""
        count, taken = history.marks.event_count, self._journal_counts.get(member.id, 0)
        self._journal_counts[member.id] = count
        for notice in history.events[max(len(history.events) - (count - taken), 0) :]:
            at, event = history.started + notice.at, notice.event
            if event in _FROM_ROWS and at > self._first_seen[member.id]:
                continue
            if event == "peer lost":
                self._add(at - DEAD_SECONDS, "bad", "lost", _LOST, printable(notice.peer))
            else:
                self._add_notice(at, notice, name)
            if event == "finished" and member.result and member.result.sha256[:8] in notice.detail:
                self._finished[member.id] = member.result.models

    def _state_events(self, now: float, name: str, before: ObservedNode | None, row: ObservedNode) -> None:
        was, member = before.state if before else "", row.member
        if row.state == DEAD != was:
            self._add(now - row.silent_seconds, "bad", "lost", _LOST, name)
        elif row.live and was == DEAD:
            self._add(now, "info", "back", "It answers again.", name)
        if member.result and member.result.votes and member.result.models != self._finished.get(member.id):
            self._finished[member.id] = member.result.models
            self._add(now, "info", "finished", f"With the model {member.result.sha256[:8]}.", name)
        elif row.state == State.LEFT.value != was and member.failure:
            self._add(now - row.silent_seconds, "warn", "failed", printable(member.failure), name)
        elif row.state == State.LEFT.value != was and not member.result:
            self._add(now - row.silent_seconds, "info", "left", "It was stopped before the finish.", name)
        if row.live and _too_hot(row) != _too_hot(before):
            celsius = member.board.celsius if member.board else None
            heat = "" if celsius is None else f" at {celsius:.0f} °C"
            if _too_hot(row):
                self._add(now, "warn", "too hot", f"Training is paused{heat}.", name)
            else:
                self._add(now, "info", "cooled", f"Training resumes{heat}.", name)

    def _warning_events(self, now: float, name: str, before: ObservedNode | None, row: ObservedNode) -> None:
        activity = row.member.activity or Activity()
        known = (before.member.activity or Activity()).notices if before else ()
        for notice in activity.notices:
            if notice not in known and notice.event != "too hot":  # that one is told from its board
                at = now - row.silent_seconds - max(activity.seconds - notice.at, 0)
                self._add_notice(at, notice, name)

    def _add_notice(self, at: float, notice: Notice, name: str) -> None:
        detail = ": ".join(filter(None, (notice.peer, notice.detail)))
        level = "info" if notice.event in MILESTONES else "warn"
        self._add(at, level, printable(notice.event), printable(detail), name)

    def _add(self, at: float, level: str, what: str, detail: str, node: str) -> None:
        for event in self._events:
            alike = (event.what, event.detail) == (what, detail) and abs(event.at - at) <= _MERGE_SECONDS
            if alike and (not node or node in event.nodes):
                return
            # Arrivals are one event only if they came together.
            if alike and len(event.nodes) < _MAX_NAMED and (detail or abs(event.at - at) <= 3):
                event.nodes.append(node)
                return
        self._events.append(Event(at, level, what, detail, [node] if node else []))
        self._events = sorted(self._events, key=lambda event: event.at)[-MAX_EVENTS:]


def _too_hot(row: ObservedNode | None) -> bool:
    return bool(row and row.member.board and row.member.board.too_hot)
