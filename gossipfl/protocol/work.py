"""Whose training a model holds: a version vector, with one counter for each process in each round.

Only that process raises its counter, and counters merge by their maximum. So no work is counted twice,
however often models are mixed, stored or cloned, and two models can be compared exactly.
"""

from __future__ import annotations

from collections import Counter
from typing import Dict, Mapping

from msgspec import Meta, Struct, field
from msgspec.structs import replace
from typing_extensions import Annotated

from gossipfl.protocol.records import MAX_COUNT, Count, Id, Lineage, Signature, Text

MAX_ENTRIES = 100_000
MAX_NODES = 8192
EXACT_ROUNDS = 32  # the counters of earlier rounds are added up by node name, so that the vector is bounded
_EXACT_ENTRIES = 4096  # a large fleet keeps fewer rounds
# A node's last steps often miss a version. More than this part of its work in a round is called missing,
_TOLERATED_SHARE = 0.1
_TOLERATED_FLEET_SHARE = 0.01  # unless that is both under half of it, and under this part of the fleet's.


class Contribution(Struct, frozen=True, array_like=True, omit_defaults=True):
    """What one process has trained in one round."""

    node: Text
    data_id: Text
    round: Count
    samples: Count
    signature: Signature = b""  # where there are device keys


Contributions = Annotated[Dict[Id, Contribution], Meta(max_length=MAX_ENTRIES)]  # by `counter_of`
ByNode = Annotated[Dict[Text, Count], Meta(max_length=MAX_NODES)]


class Work(Struct, frozen=True):
    """All the training that a model's history accounts for."""

    counters: Contributions = field(default_factory=dict)
    horizon: Count = 0  # the counters of rounds before this one are in `folded`
    folded: ByNode = field(default_factory=dict)
    discarded: ByNode = field(default_factory=dict)  # the part that was held back or rolled back

    def total(self) -> int:
        return min(sum(self.folded.values()) + total_of(self.counters), MAX_COUNT)

    def by_node(self) -> dict[str, int]:
        return summed(self.folded, by_node(self.counters))

    def held_by_node(self) -> dict[str, int]:
        return excess(self.by_node(), self.discarded)

    def holding_only(self, held: Mapping[str, int]) -> Work:
        """After a return to a version that holds less."""
        return replace(self, discarded=excess(self.by_node(), held))

    def adding(self, more: Mapping[str, Contribution]) -> Work:
        counters = dict(self.counters)
        raise_counters(counters, {key: each for key, each in more.items() if each.round >= self.horizon})
        return replace(self, counters=counters)

    def gain(self, more: Mapping[str, Contribution]) -> int:
        """How much `adding` would raise the total."""
        had = self.counters
        return sum(
            max(each.samples - had[key].samples, 0) if key in had else each.samples
            for key, each in more.items()
            if each.round >= self.horizon
        )

    def union(self, other: Work) -> Work:
        horizon = max(self.horizon, other.horizon)
        a, b = self.fold(horizon), other.fold(horizon)
        both = Work(a.counters, horizon, greater(a.folded, b.folded)).adding(b.counters)
        # Discards are only sums. A node that has trained on both sides may have lost other samples on each.
        all_work = both.by_node()
        limits = (a.discarded, b.discarded, excess(all_work, a.by_node()), excess(all_work, b.by_node()))
        distinct = {node: min(each.get(node, 0) for each in limits) for node in a.discarded}
        return replace(both, discarded=summed(greater(a.discarded, b.discarded), distinct))

    def beyond(self, other: Work) -> dict[str, int]:
        """By node, what this model holds and the other's history lacks."""
        unknown = excess(self.union(other).by_node(), other.by_node())
        return excess(unknown, excess(self.discarded, other.discarded))

    def fold(self, horizon: int) -> Work:
        if horizon <= self.horizon:
            return self
        old = {key: each for key, each in self.counters.items() if each.round < horizon}
        counters = {key: each for key, each in self.counters.items() if key not in old}
        return Work(counters, horizon, summed(self.folded, by_node(old)), self.discarded)

    def bounded(self, last_round: int) -> Work:
        rounds = sorted((each.round for each in self.counters.values()), reverse=True)
        crowded = rounds[_EXACT_ENTRIES] + 1 if len(rounds) > _EXACT_ENTRIES else 0
        return self.fold(max(last_round - EXACT_ROUNDS + 1, min(crowded, last_round)))


def counter_of(lineage: Lineage, process: str) -> str:
    return lineage.tag + process[:32]


def raise_counters(counters: dict[str, Contribution], news: Mapping[str, Contribution]) -> None:
    for key, each in news.items():
        known = counters.get(key)
        if each.samples > known.samples if known else each.samples and len(counters) < MAX_ENTRIES:
            counters[key] = each


def total_of(counters: Mapping[str, Contribution]) -> int:
    return sum(each.samples for each in counters.values())


def by_node(counters: Mapping[str, Contribution]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for each in counters.values():
        sums[each.node] += each.samples
    return _within_limits(sums)


def missing(trained: Mapping[str, Contribution], held: Mapping[str, Contribution]) -> dict[str, int]:
    """By node, the samples that were `trained` and are not `held`, if they are more than its last steps."""
    totals: Counter[tuple[str, int]] = Counter()
    absent: Counter[tuple[str, int]] = Counter()
    rounds: Counter[int] = Counter()
    for key, each in trained.items():
        rounds[each.round] += each.samples
        totals[each.node, each.round] += each.samples
        absent[each.node, each.round] += max(each.samples - (held[key].samples if key in held else 0), 0)
    found: Counter[str] = Counter()
    for (node, number), count in absent.items():
        total = totals[node, number]
        if count > max(_TOLERATED_SHARE * total, min(_TOLERATED_FLEET_SHARE * rounds[number], total / 2)):
            found[node] += count
    return _within_limits(found)


def excess(a: Mapping[str, int], b: Mapping[str, int]) -> dict[str, int]:
    return dict(Counter(a) - Counter(b))


def summed(a: Mapping[str, int], b: Mapping[str, int]) -> dict[str, int]:
    return _within_limits(Counter(a) + Counter(b))


def greater(a: Mapping[str, int], b: Mapping[str, int]) -> dict[str, int]:
    return _within_limits(Counter(a) | Counter(b))


def _within_limits(counts: Counter[str]) -> dict[str, int]:
    """Past the limit on names, the smallest counts are added up under the empty name."""
    if len(counts) > MAX_NODES:
        kept = Counter(dict(counts.most_common(MAX_NODES - 1)))
        counts = kept + Counter({"": sum((counts - kept).values())})
    return {node: min(count, MAX_COUNT) for node, count in sorted(counts.items())}
