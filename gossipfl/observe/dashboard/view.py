"""What the page is sent. Every judgement is made here, and the page only draws."""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import dataclass, replace
from typing import Iterable, Mapping, Sequence

import msgspec
from msgspec import structs

from gossipfl.observe.dashboard.alerts import alerts
from gossipfl.observe.dashboard.events import Events
from gossipfl.observe.dashboard.history import MAX_NODES, Charts, NodeHistory
from gossipfl.observe.dashboard.rows import by_name, distances, leading_round, links, progress, usual_layout
from gossipfl.observe.dashboard.stored import StoredRun
from gossipfl.observe.dashboard.trend import Trend
from gossipfl.observe.dashboard.verdict import stored_verdict, verdict
from gossipfl.observe.logs import printable
from gossipfl.observe.observed_node import ObservedNode
from gossipfl.observe.points import Points
from gossipfl.protocol.activity import Activity
from gossipfl.protocol.board import Board
from gossipfl.protocol.journal import Point
from gossipfl.protocol.messages import Catalogue
from gossipfl.protocol.versions import as_json

_SCORES = ("accuracy", "mAP50", "mae")
_MISMATCH = "layouts differ"
_THIS_MACHINE = "this machine"
_RATE_REPORTS = 6


@dataclass(frozen=True)
class _Node:
    """One row of the page's node table."""

    name: str
    state: str
    live: bool
    counted: bool  # in the fleet's figures
    address: str
    samples: int
    speed: float | None
    loss: float | None
    score: float | None
    distance: float | None
    traffic: float | None  # bytes sent per second
    exchanges: int | None
    board: Board | None


class View:
    """Turns successive member rows into the JSON that the page draws."""

    def __init__(self, fleet: str, own_id: str) -> None:
        self._fleet = printable(fleet)
        self._own_id = own_id
        self._rows: dict[str, ObservedNode] = {}
        self._problems: Sequence[str] = ()
        self._reports: dict[str, deque[Activity]] = {}  # the last few of each process
        self._score = _SCORES[0]
        self._trend, self._events = Trend(), Events()
        self._histories: dict[str, NodeHistory] = {}
        self._sampled: dict[str, Points] = {}  # from the rows, for nodes that give no journal
        self._charts: Charts | None = None
        self._drawn: object = None
        self._curves_version = 0
        self._mismatches: dict[str, str] = {}
        self._catalogue, self._versions_version = Catalogue(), 0
        self._stored: StoredRun | None = None  # while it stands in for a fleet
        self._final_losses: dict[str, float | None] = {}  # a row shows them until the next round has its own
        self._overview = b""

    def update(
        self,
        now: float,
        found: Sequence[ObservedNode],
        problems: Sequence[str],
        histories: Mapping[str, NodeHistory] | None = None,
    ) -> None:
        if found or not any(row.member.result for row in self._rows.values()):  # a finished run stays shown
            self._rows = by_name(self._with_latest_reports(found))
        rows, self._problems, self._overview = self._rows, [printable(each) for each in problems], b""
        self._choose_score(name for row in rows.values() for name in row.member.metrics)
        self._events.update(now, rows, problems, histories or {})
        self._note_mismatches(histories or {})
        if found:
            self._stored = None
            self._follow(now, histories or {})
        self._update_trend(now, usual_layout(rows))

    def show_versions(self, catalogue: Catalogue, stored: StoredRun) -> None:
        if catalogue != self._catalogue:
            self._catalogue, self._versions_version, self._overview = (
                catalogue,
                self._versions_version + 1,
                b"",
            )
        if not self._rows and catalogue is stored.catalogue and catalogue.current:
            self._stored, self._overview = stored, b""
            self._choose_score(name for point in stored.history.points[-1:] for name in point.metrics)
            self._draw({_THIS_MACHINE: stored.history})

    def versions(self) -> bytes:
        catalogue = self._catalogue
        fields = (
            as_json(each, catalogue.versions, catalogue.current, catalogue.stored)
            for each in catalogue.versions
        )
        return msgspec.json.encode({"versions": list(fields)})

    def _choose_score(self, recorded: Iterable[str]) -> None:
        names = set(recorded)
        self._score = next((name for name in _SCORES if name in names), self._score)

    def _note_mismatches(self, histories: Mapping[str, NodeHistory]) -> None:
        """A row holds a warning for two minutes, and the mismatch may last for days."""
        known, self._mismatches = self._mismatches, {}
        for member in (row.member for row in self._rows.values()):
            notices = [
                *histories.get(member.id, NodeHistory()).events,
                *(member.activity or Activity()).notices,
            ]
            details = [printable(each.detail) for each in notices if each.event == _MISMATCH]
            self._mismatches[member.id] = details[-1] if details else known.get(member.id, "")

    def _follow(self, now: float, histories: Mapping[str, NodeHistory]) -> None:
        """A node that is gone keeps its curves until the room is needed."""
        present = {
            name: histories[row.member.id] for name, row in self._rows.items() if row.member.id in histories
        }
        for node in self._nodes():
            member = self._rows[node.name].member
            if node.live and node.name not in present and len(present) < MAX_NODES:
                points = self._sampled.setdefault(node.name, Points())
                figures = (-1 if each is None else each for each in (node.distance, node.traffic))
                if not (member.result and points.kept and points.kept[-1].metrics == member.metrics):
                    points.add(Point(int(now), member.metrics, *figures), at_once=bool(member.result))
                present[node.name] = NodeHistory(points.kept)
        gone = {
            name: each
            for name, each in self._histories.items()
            if name not in present and name != _THIS_MACHINE
        }
        self._draw(dict([*gone.items(), *present.items()][-MAX_NODES:]))
        self._sampled = {name: each for name, each in self._sampled.items() if name in self._histories}

    def _draw(self, histories: dict[str, NodeHistory]) -> None:
        drawn = self._score, {name: (len(each.points), each.points[-1:]) for name, each in histories.items()}
        self._histories = histories
        if drawn != self._drawn:
            self._drawn, self._charts, self._curves_version = drawn, None, self._curves_version + 1

    def _update_trend(self, now: float, rows: dict[str, ObservedNode]) -> None:
        self._final_losses = {
            name: row.loss if row.member.result else self._final_losses.get(name)
            for name, row in rows.items()
        }
        if any(row.training for row in rows.values()):
            losses = [
                row.loss
                for name, row in rows.items()
                if row.training and row.loss is not None and row.loss != self._final_losses.get(name)
            ]
            median = statistics.median(losses) if losses else None
            self._trend.update(now, progress(rows.values()) or 0, median, leading_round(rows.values()))
            recorded = (self._histories[name].points for name in rows if name in self._histories)
            firsts = [
                next((each.metrics["loss"] for each in points if "loss" in each.metrics), None)
                for points in recorded
            ]
            if known := [each for each in firsts if each is not None]:
                self._trend.note_first_loss(statistics.median(known))

    def overview(self, now: float) -> bytes:
        """Cached until the next update, however many pages are open."""
        if not self._overview:
            self._overview = msgspec.json.encode(self._describe(now))
        return self._overview

    def curves(self, now: float) -> bytes:
        charts = self._charts = self._charts or Charts(self._histories, self._score)
        ages = [round(now - time, 1) for time in charts.times]
        return msgspec.json.encode({"ages": ages, "medians": charts.medians, "nodes": charts.nodes})

    def _describe(self, now: float) -> dict[str, object]:
        rows, found = self._rows, alerts(self._rows, self._mismatches)
        judged = verdict(rows, found, self._trend, self._problems)
        catalogue = self._catalogue
        current = next((each for each in catalogue.versions if each.sha256 == catalogue.current), None)
        if self._stored and current:
            judged = stored_verdict(current, final=self._stored.final)
        running = any(row.training for row in rows.values()) and judged.level != "bad"
        own = (name for name, row in rows.items() if row.member.id == self._own_id)
        return {
            "fleet": self._fleet,
            "servedBy": next(own, None),
            "verdict": judged,
            "troubles": found,
            "progress": progress(usual_layout(rows).values()),
            "secondsLeft": self._trend.seconds_left if running else None,
            "scoreName": self._score,
            "hasModel": catalogue.current in catalogue.stored
            or any(row.live and row.member.layout for row in rows.values()),
            "ended": any(row.member.id == self._own_id and not row.live for row in rows.values()),
            "nodes": self._nodes(),
            "links": list(links(rows)),
            "events": self._events.latest_first(),
            "now": now,  # on the clock of the events
            "curvesVersion": self._curves_version,
            "versionsVersion": self._versions_version,
        }

    def _nodes(self) -> list[_Node]:
        apart, counted = distances(self._rows), usual_layout(self._rows)
        return [
            self._node(name, row, apart.get(name), counted=name in counted)
            for name, row in self._rows.items()
        ]

    def _node(self, name: str, row: ObservedNode, distance: float | None, *, counted: bool) -> _Node:
        member, board, activity = row.member, row.member.board, row.member.activity
        return _Node(
            name=name,
            state="paused" if row.live and member.pause_ordered else row.state,
            live=row.live,
            counted=counted,
            address=printable(row.address),
            samples=member.samples,
            speed=row.speed if row.training else None,
            loss=row.loss,
            score=member.metrics.get(self._score),
            distance=distance,
            traffic=self._traffic(member.id) if row.live else None,
            exchanges=activity.exchanges if activity else None,
            board=board
            and replace(board, model=printable(board.model), power_mode=printable(board.power_mode)),
        )

    def _traffic(self, member_id: str) -> float | None:
        reports = self._reports.get(member_id)
        if not reports or len(reports) < 2:
            return None
        first, last = reports[0], reports[-1]
        return max(last.bytes_sent - first.bytes_sent, 0) / (last.seconds - first.seconds)

    def _with_latest_reports(self, rows: Sequence[ObservedNode]) -> list[ObservedNode]:
        """A node of an older release passes rows on without their activity."""
        self._reports = {
            row.member.id: self._reports.get(row.member.id) or deque(maxlen=_RATE_REPORTS) for row in rows
        }
        completed = []
        for row in rows:
            reports, activity = self._reports[row.member.id], row.member.activity
            if activity and (not reports or activity.seconds > reports[-1].seconds):
                reports.append(activity)
            elif reports and not activity:
                row = replace(row, member=structs.replace(row.member, activity=reports[-1]))
            completed.append(row)
        return completed
