"""What is wrong with each node, judged from the member rows alone."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Iterator, Mapping

from gossipfl.observe.dashboard.rows import distances
from gossipfl.observe.logs import printable
from gossipfl.observe.observed_node import DEAD, ObservedNode
from gossipfl.protocol.activity import Activity

_STALL_SECONDS = 30  # or ten of its steps; validation may rightly take longer
_QUIET_SECONDS = 120
_FAILING_SECONDS = 10
_ROLLBACK_SECONDS = 60
_OUTLIER_RATIO = 4.0  # to the fleet's median
_MIN_OUTLIER_DISTANCE = 0.2
_MIN_OUTLIER_LOSS = 1.0  # on skewed data, small losses can differ many times over
_LOW_MEMORY = 0.04


@dataclass(frozen=True)
class Alert:
    """One problem of one node, as the page shows it."""

    node: str
    what: str  # follows the node's name in a sentence
    detail: str = ""
    halted: bool = False  # it adds nothing to the fleet's training


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def alerts(rows: dict[str, ObservedNode], mismatches: Mapping[str, str]) -> list[Alert]:
    """The most serious alert of each node, with halted nodes first. `mismatches` are by process."""
    failed = [
        Alert(name, "has failed", printable(row.member.failure))
        for name, row in rows.items()
        if row.member.failure
    ]
    live = {name: row for name, row in rows.items() if row.live}
    if not live:
        rows = {name: row for name, row in rows.items() if not row.ending}
    found: dict[str, Alert] = {}
    for alert in (
        *failed,
        *_dead(rows),
        *_excluded(live, mismatches),
        *_self_reported(live),
        *_outliers(live),
    ):
        found.setdefault(alert.node, alert)
    return sorted(found.values(), key=lambda alert: (not alert.halted, alert.node))


def _dead(rows: dict[str, ObservedNode]) -> Iterator[Alert]:
    for name, row in rows.items():
        if row.state == DEAD:
            silence = _duration(row.silent_seconds)
            detail = f"Last heard {silence} ago. Check its power, its network and its log."
            yield Alert(name, "has stopped answering", detail, halted=True)


def _excluded(live: dict[str, ObservedNode], mismatches: Mapping[str, str]) -> Iterator[Alert]:
    layouts = Counter(row.member.layout for row in live.values() if row.member.layout)
    (usual, most), *others = layouts.most_common(2) or [("", 0)]
    undecided = bool(others) and others[0][1] == most
    excluded_by = defaultdict(list)
    for name, row in live.items():
        for excluded in row.member.set_aside:
            excluded_by[excluded].append(name)
    for name, row in live.items():
        if row.member.layout and (undecided or row.member.layout != usual):
            detail = mismatches.get(row.member.id) or "Use the same model and classes on every node."
            yield Alert(name, "has another model or class list", detail, halted=not undecided)
        if row.member.id in excluded_by:
            by = ", ".join(sorted(excluded_by[row.member.id])[:3])
            yield Alert(name, "is set aside", f"{by} found its weights faulty. Check its data; restart it.")


def _self_reported(live: dict[str, ObservedNode]) -> Iterator[Alert]:
    for name, row in live.items():
        member, board, activity = row.member, row.member.board, row.member.activity or Activity()
        if board and board.too_hot:
            heat = "" if board.celsius is None else f" at {board.celsius:.0f} °C"
            yield Alert(name, "is too hot", f"Its training is paused{heat}, until it cools.", halted=True)
        if row.training and activity.idle > max(_STALL_SECONDS, 10 * member.step_seconds):
            detail = f"No step for {_duration(activity.idle)}. It is validating, or its data loader is stuck."
            yield Alert(name, "is not stepping", detail, halted=True)
        if row.training and activity.loss_invalid:
            yield Alert(name, "has a loss of NaN", "Check its data, or lower the learning rate.", halted=True)
        rollback = _notice(row, "rolled back", _ROLLBACK_SECONDS)
        if rollback or member.diverged:
            yield Alert(name, "has diverged", rollback or "It is taking a peer's model.")
        if activity.quiet > (_FAILING_SECONDS if activity.failure else _QUIET_SECONDS):
            reason = f" It last failed {printable(activity.failure)}." if activity.failure else ""
            yield Alert(name, "is not exchanging", f"No exchange for {_duration(activity.quiet)}.{reason}")
        memory, free = (board.memory_bytes, board.free_bytes) if board else (None, None)
        if memory and free is not None and free < _LOW_MEMORY * memory:
            yield Alert(name, "is short of memory", f"{free / 1e6:.0f} MB are free. Lower --batch.")


def _outliers(live: dict[str, ObservedNode]) -> Iterator[Alert]:
    training = {name: row for name, row in live.items() if row.training}
    losses = {name: row.loss for name, row in training.items() if row.loss is not None}
    for name, loss, usual in _far_above(losses, _MIN_OUTLIER_LOSS):
        detail = f"{loss:.3g}, where the median is {usual:.3g}. Check its labels and its learning rate."
        yield Alert(name, "has a high loss", detail)
    for name, distance, usual in _far_above(distances(training), _MIN_OUTLIER_DISTANCE):
        detail = f"Its weights are {distance:.0%} from its partners', where the median is {usual:.1%}."
        yield Alert(name, "is far from the others", detail)


def _far_above(values: dict[str, float], least: float) -> list[tuple[str, float, float]]:
    if len(values) < 3:
        return []
    usual = statistics.median_low(values.values())
    limit = max(_OUTLIER_RATIO * usual, least)
    return [(name, value, usual) for name, value in values.items() if value > limit]


def _notice(row: ObservedNode, event: str, seconds: float) -> str:
    activity = row.member.activity or Activity()
    recent = [each for each in activity.notices if activity.seconds - each.at <= seconds]
    return next((printable(each.detail) for each in reversed(recent) if each.event == event), "")
