"""/metrics. Its registry is its own, so a host program's metrics and ours stay apart."""

from __future__ import annotations

from collections import Counter
from typing import Any, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gossipfl.observe.dashboard.rows import Source, by_name, distances, progress, usual_layout
from gossipfl.observe.logs import printable
from gossipfl.observe.observed_node import DEAD, ObservedNode
from gossipfl.protocol.records import State

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_STATES = (*(state.value for state in State), DEAD)
# The name, the part of a row that holds the figure, its field there, and the help text.
_METRICS = (
    ("progress_ratio", "member", "progress", "The share of this round's budget that is spent."),
    ("samples", "member", "samples", "Training samples that the node holds."),
    ("samples_per_second", "row", "speed", "The node's training speed."),
    ("paused", "member", "pause_ordered", "1 while `gossipfl pause` is in force for it."),
    ("samples_trained_total", "activity", "samples", "Samples that this process has trained on."),
    ("exchanges_total", "activity", "exchanges", "Exchanges that this process has completed."),
    ("sent_bytes_total", "activity", "bytes_sent", "Bytes that this process has sent to peers."),
    ("rollbacks_total", "activity", "rollbacks", "Times that its training has diverged."),
    ("idle_seconds", "activity", "idle", "For how long it should have trained and has not."),
    ("quiet_seconds", "activity", "quiet", "For how long it has had neighbours and no exchange."),
    ("board_celsius", "board", "celsius", "The board's temperature."),
    ("board_watts", "board", "watts", "The power that the board draws."),
    ("board_gpu_load_ratio", "board", "gpu_load", "The GPU's load."),
    ("board_memory_bytes", "board", "memory_bytes", "The board's memory."),
    ("board_free_bytes", "board", "free_bytes", "The memory that is available."),
    ("board_too_hot", "board", "too_hot", "1 while heat has paused its training."),
)


class Exporter:
    """Collects the metrics. An observer reports all nodes; a node only itself, so none counts twice."""

    def __init__(self, fleet: str, source: Source) -> None:
        self._fleet = printable(fleet)
        self._source = source
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)  # type: ignore[arg-type,unused-ignore]

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        rows, own_id = by_name(self._source.rows()), self._source.own_id
        reported = {name: row for name, row in rows.items() if own_id in ("", row.member.id)}
        live = {name: row for name, row in reported.items() if row.live}

        counts, spent = Counter(row.state for row in rows.values()), progress(usual_layout(rows).values())
        by_state = {(state,): counts[state] for state in _STATES}
        yield self._family("fleet_nodes", "The nodes in each state.", ["state"], by_state)
        yield self._family("fleet_progress_ratio", "The share of the budget that is spent.", [], {(): spent})
        states = {(name, state): row.state == state for name, row in reported.items() for state in _STATES}
        yield self._family("state", "1 for the state that the node is in.", ["node", "state"], states)
        scores = {
            (name, printable(metric)): value
            for name, row in live.items()
            for metric, value in row.member.metrics.items()
        }
        yield self._family("metric", "The latest loss, accuracy and the like.", ["node", "metric"], scores)
        apart = {(name,): distance for name, distance in distances(rows).items() if name in live}
        yield self._family("distance_ratio", "From its partners' weights, over their size.", ["node"], apart)
        for figure, part, field, text in _METRICS:
            values = {(name,): _read(row, part, field) for name, row in live.items()}
            yield self._family(figure, text, ["node"], values)

    def _family(self, name: str, text: str, labels: list[str], values: dict[Any, Any]) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"gossipfl_{name}", text, labels=["fleet", *labels])
        for key, value in values.items():
            if value is not None:
                family.add_metric([self._fleet, *key], float(value))
        return family


def _read(row: ObservedNode, part: str, field: str) -> Any:
    return getattr({"row": row, "member": row.member}.get(part) or getattr(row.member, part), field, None)
