"""The dashboard's input, one row for each device, and the figures derived from it."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Iterable, Mapping, Sequence

from gossipfl.errors import GossipError
from gossipfl.observe.dashboard.history import NodeHistory
from gossipfl.observe.logs import printable
from gossipfl.observe.observed_node import DEAD, ObservedNode, by_device
from gossipfl.protocol.activity import MILLION, SHORT_ID, Activity
from gossipfl.protocol.handshake import leader
from gossipfl.protocol.messages import Catalogue
from gossipfl.protocol.records import Lineage, State
from gossipfl.protocol.versions import Version

_HEARD_SECONDS = 2.0  # a live row is often this old


class Source:
    """Where the dashboard gets its rows: a node, or an observer."""

    own_id = ""  # empty for an observer

    def rows(self) -> Sequence[ObservedNode]:
        return []

    def histories(self) -> Mapping[str, NodeHistory]:
        """By process, for those that have given their journal."""
        return {}

    def catalogue(self) -> Catalogue | None:
        """The fleet's versions. None leaves that to the local state folder."""
        return None

    def not_ready_reason(self) -> str:
        """Why /readyz fails, in words that reveal nothing. Empty if it does not."""
        return "no model yet"

    def problems(self) -> Sequence[str]:
        """Why nodes that were found could not be asked."""
        return []

    async def model(self) -> bytes:
        """The current model's file. Raises GossipError if there is none to be had."""
        raise GossipError("This node has no model yet.")

    async def version(self, version: Version) -> bytes:
        """The file of one in `catalogue`. Raises GossipError."""
        raise GossipError(f"Version {version.number} is not stored within reach.")


def by_name(rows: Iterable[ObservedNode]) -> dict[str, ObservedNode]:
    """Each device under a name of its own. A restarted node hides the rows of its earlier processes."""
    kept: list[ObservedNode] = []
    for device in by_device(sorted(rows, key=lambda row: (not row.live, row.silent_seconds))):
        later: list[ObservedNode] = []
        for row in device:
            finished = row.member.state is State.FINISHED and not row.member.standby
            if row.state == DEAD and finished:  # we have only missed its goodbye
                row = replace(row, state=State.LEFT.value)
            if not later or (row.live and not any(_supersedes(each, row) for each in later)):
                later.append(row)
        kept += later
    kept.sort(key=lambda row: row.member.id)
    names = [printable(row.member.node) for row in kept]
    counts = Counter(names)
    return {
        name if counts[name] == 1 else f"{name} ({row.member.id[:SHORT_ID]})": row
        for name, row in zip(names, kept)
    }


def _supersedes(later: ObservedNode, earlier: ObservedNode) -> bool:
    """Whether `later` is a restart of `earlier`: the same port, or no news of `earlier` since it began."""
    uptime = later.member.activity.seconds if later.member.activity else math.inf
    return later.listens_like(earlier) or earlier.silent_seconds > uptime + _HEARD_SECONDS


def links(rows: dict[str, ObservedNode]) -> dict[tuple[str, str], float | None]:
    """The pairs of live nodes that have exchanged lately, and how far apart their models were."""
    names = {row.member.id[:SHORT_ID]: name for name, row in rows.items() if row.live}
    measured: dict[tuple[str, str], list[float]] = {}
    for name in names.values():
        member = rows[name].member
        for partner, millionths in (member.activity or Activity()).partners.items():
            other = names.get(partner, name)
            if other != name:
                values = measured.setdefault((min(name, other), max(name, other)), [])
                if member.result and member.result == rows[other].member.result:
                    values.append(0.0)
                elif millionths is not None:
                    values.append(millionths / MILLION)
    return {pair: statistics.fmean(values) if values else None for pair, values in measured.items()}


def distances(rows: dict[str, ObservedNode]) -> dict[str, float]:
    """For each node, the lower median over its partners, so that one stray model stands out alone."""
    measured = defaultdict(list)
    for pair, distance in links(rows).items():
        if distance is not None:
            for name in pair:
                measured[name].append(distance)
    return {name: statistics.median_low(values) for name, values in measured.items()}


def usual_layout(rows: dict[str, ObservedNode]) -> dict[str, ObservedNode]:
    """Without the nodes whose model or classes are not those of most: they do not speak for the fleet."""
    present = (row.member for row in rows.values() if row.live or (row.member.result and row.state != DEAD))
    counts = Counter(member.layout for member in present if member.layout)
    most = max(counts.values(), default=0)
    return {
        name: row for name, row in rows.items() if counts[row.member.layout] == most or not row.member.layout
    }


def leading_round(rows: Iterable[ObservedNode]) -> Lineage | None:
    """That of the live nodes, if any has a model."""
    modelled = [row for row in rows if row.member.layout]
    counted = [row for row in modelled if row.live] or modelled
    return leader([row.member for row in counted]).lineage if counted else None


def progress(rows: Iterable[ObservedNode]) -> float | None:
    """None for a fleet without a budget."""
    budgeted = [row for row in rows if row.member.epochs]
    counted = [row for row in budgeted if row.live] or budgeted
    if not counted:
        return None
    leading = leader([row.member for row in counted])
    return min(max(row.member.progress for row in counted if row.member.lineage == leading.lineage), 1.0)
