"""A version: a model that was published or kept, with what is known about it."""

from __future__ import annotations

import itertools
from typing import Any, Collection, Dict, Iterable, Tuple

from msgspec import Meta, Struct, field
from typing_extensions import Annotated

from gossipfl.errors import UsageError
from gossipfl.protocol.coverage import MAX_DEVICES, Covered
from gossipfl.protocol.records import MAX_COUNT, Count, Id, Text
from gossipfl.protocol.scores import MAX_PARENTS, DeviceScore, Figures, class_metrics, pooled
from gossipfl.protocol.work import ByNode

MAX_REASON = 1000
_MIN_HASH_CHARS = 8

Reason = Annotated[str, Meta(max_length=MAX_REASON)]
Scoresheet = Annotated[Dict[Text, DeviceScore], Meta(max_length=MAX_DEVICES)]  # by device
# By node: how many of its samples were new in a round, and how many it had
Changed = Annotated[Dict[Text, Tuple[Count, Count]], Meta(max_length=MAX_DEVICES)]


class Version(Struct, frozen=True):
    """Its model never changes. Its scores and their verdict are added once."""

    number: Count
    sha256: Id
    round: Count = 1
    parents: Annotated[Tuple[Id, ...], Meta(max_length=MAX_PARENTS)] = ()  # the one with the most work first
    work: ByNode = field(default_factory=dict)  # the samples that it has been trained on, in all rounds
    missing: ByNode = field(default_factory=dict)  # trained in its round, and not in it
    left_out: ByNode = field(default_factory=dict)  # the same, with every node's last steps counted too
    changed: Changed = field(default_factory=dict)
    covered: Covered = field(default_factory=dict)
    scores: Scoresheet = field(default_factory=dict)
    worse: Reason = ""  # how it falls short of a parent
    held_back: bool = False  # for that reason, it did not become current
    kept: Reason = ""  # why it was kept, if another model took its place without holding its work

    @property
    def total_work(self) -> int:
        return min(sum(self.work.values()), MAX_COUNT)

    def figures(self) -> Figures:
        return pooled([score for _, score in sorted(self.scores.items())])


def scores_as_json(version: Version) -> dict[str, Any]:
    """For the whole fleet, by node and by class. Nodes that share a name are numbered."""
    by_node: dict[str, dict[str, float]] = {}
    for _, score in sorted(version.scores.items(), key=lambda each: (each[1].node, each[0])):
        if score.figures.metrics:
            names = itertools.chain(
                [score.node], (f"{score.node} ({number})" for number in itertools.count(2))
            )
            by_node[next(name for name in names if name not in by_node)] = score.figures.metrics
    figures = version.figures()
    by_class = {
        name: {**class_metrics(counts), "samples": counts[0]} for name, counts in figures.classes.items()
    }
    return {"metrics": figures.metrics, "metrics_by_node": by_node, "metrics_by_class": by_class}


def as_json(
    version: Version, known: Iterable[Version], current: str, stored: Collection[str]
) -> dict[str, Any]:
    sha256 = version.sha256
    accepted = sha256 == current or any(sha256 in each.parents for each in known)
    kept = f"It gave way, as {version.kept}." if version.kept and sha256 != current else ""
    return {
        "version": version.number,
        "sha256": sha256,
        "parents": version.parents,
        "current": sha256 == current,
        "nodes": sorted(node for node, samples in version.work.items() if samples),
        "held_back": version.held_back and not accepted,
        "kept": bool(kept),
        "reason": f"{version.worse} {kept}".strip() or None,
        "work_by_node": version.work,
        **scores_as_json(version),
        "stored": sha256 in stored,
    }


def find(versions: Iterable[Version], wanted: str) -> Version:
    """By its number, or by the start of its hash. Raises UsageError."""
    versions, text = list(versions), wanted.strip().lower()
    by_hash = len(text) >= _MIN_HASH_CHARS
    found = {
        each.sha256: each
        for each in versions
        if (each.sha256.startswith(text) if by_hash else text.lstrip("v") == str(each.number))
    }
    if len(found) > 1:
        hashes = ", ".join(sorted(sha256[:12] for sha256 in found))
        raise UsageError(f"Parts of the fleet each made a version {text}. Name one by its hash: {hashes}.")
    if not found:
        numbers = ", ".join(map(str, sorted({each.number for each in versions})[-20:]))
        raise UsageError(f"There is no version {wanted[:70]!r}. Kept are: {numbers or 'none'}.")
    return next(iter(found.values()))
