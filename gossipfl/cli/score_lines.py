"""A version's scores in a few lines, however many devices and classes there are."""

from __future__ import annotations

from typing import Mapping

from gossipfl.cli import words
from gossipfl.protocol.scores import baseline
from gossipfl.protocol.verdict import deciding_metric, lower_is_better
from gossipfl.protocol.versions import Version, scores_as_json

MAX_NAMED = 12


def score_lines(version: Version, most: int = MAX_NAMED) -> list[tuple[str, str]]:
    """Each with its topic. The weakest devices and classes come first, and at most `most` are named."""
    scores = scores_as_json(version)
    metric = deciding_metric(scores["metrics"])
    if metric is None:
        return []
    by_node = {node: each[metric] for node, each in scores["metrics_by_node"].items() if metric in each}
    by_class = {name: each["recall"] for name, each in scores["metrics_by_class"].items() if each["samples"]}
    figures = version.figures()
    kind = "training sample" if figures.seen else "held-out sample"
    held_out = f", on {words.counted(figures.samples, kind)}" if figures.samples else ""
    lines = [("Fleet", words.scores(scores["metrics"]) + held_out)]
    if guessed := baseline(figures):
        guess = "the commonest class" if "accuracy" in guessed else "the mean"
        lines.append(("Baseline", f"{words.scores(guessed)}, by always guessing {guess}"))
    if len(by_node) > 1:
        lines.append(("Devices", _weakest_first(metric, by_node, most)))
    if by_class:
        lines.append(("Classes", _weakest_first("recall", by_class, most, ".1%")))
    return lines


def _weakest_first(metric: str, values: Mapping[str, float], most: int, form: str = "") -> str:
    names = sorted(values, key=values.__getitem__, reverse=lower_is_better(metric))
    named = ", ".join(f"{name} {values[name]:{form or words.score_format(metric)}}" for name in names[:most])
    rest = f", and {len(names) - most:,} that are no worse" if len(names) > most else ""
    return f"{words.metric_name(metric)}: {named}{rest}"
