"""What each device measures on its own held-out samples, and the fleet's figures that follow from it."""

from __future__ import annotations

import itertools
import math
from typing import Counter, Dict, Iterable, Mapping, Optional, Sequence, Tuple

from msgspec import Meta, Struct, field
from typing_extensions import Annotated

from gossipfl.protocol import wire
from gossipfl.protocol.coverage import MAX_DEVICES
from gossipfl.protocol.records import (
    MAX_CLASS_CHARS,
    MAX_CLASSES,
    MAX_METRICS,
    Amount,
    Count,
    Id,
    Measure,
    Signature,
    Text,
    id_suffix,
)

MAX_PARENTS = 3
# An anomaly model's errors are counted in bins of equal ratio, which add up exactly across devices.
BINS_PER_DOUBLING, MAX_BIN = 16, 1024
NORMAL_SHARE = 0.99  # of the held-out errors lie below the threshold
ClassName = Annotated[str, Meta(max_length=MAX_CLASS_CHARS)]
ClassCounts = Tuple[Count, Count, Count]  # samples of the class, predictions of it, and correct ones


class Figures(Struct, frozen=True):
    """One model's scores on one set of samples. `metrics` are means over `samples`, which is 0 if unknown."""

    metrics: Annotated[Dict[Text, Measure], Meta(max_length=MAX_METRICS)] = field(default_factory=dict)
    samples: Count = 0
    classes: Annotated[Dict[ClassName, ClassCounts], Meta(max_length=MAX_CLASSES)] = field(
        default_factory=dict
    )
    errors: Dict[Annotated[int, Meta(ge=-MAX_BIN, le=MAX_BIN)], Count] = field(default_factory=dict)  # by bin
    seen: bool = False  # the samples were trained on, so they flatter the scores


class Change(Struct, frozen=True):
    """One metric of a parent version and of the new one, on the same samples."""

    metric: Text
    before: Measure
    after: Measure
    samples: Count = 0
    discordant: Optional[Count] = None  # samples that just one of the two gets right, if that is known


class DeviceScore(Struct, frozen=True):
    """One device's scores of a new version."""

    node: Text
    figures: Figures = field(default_factory=Figures)
    weight: Count = 0  # in the fleet's means: its held-out samples, or else its training samples
    changes: Annotated[Dict[Id, Change], Meta(max_length=MAX_PARENTS)] = field(default_factory=dict)
    max_drop: Optional[Amount] = None  # None if it lets a worse version become current
    signature: Signature = b""  # where there are device keys


def device_of(key: str) -> str:
    """The state folder that a key of a scoresheet names."""
    return key.partition("/")[0]


def by_scorer(scores: Mapping[str, DeviceScore]) -> dict[tuple[str, str], DeviceScore]:
    """By state folder and node. Any node can claim a folder, but a device key fixes the node's name."""
    return {(device_of(key), score.node): score for key, score in scores.items()}


def merge_scores(
    ours: Mapping[str, DeviceScore], theirs: Mapping[str, DeviceScore]
) -> dict[str, DeviceScore]:
    """Of a scorer that has scored twice, around a restart, every node keeps the same score.

    Nodes that claim one state folder each get a key of their own, so that none displaces another.
    """
    known = by_scorer(ours)
    for scorer, score in by_scorer(theirs).items():
        old = known.get(scorer)
        if old != score and (wire.encode(score) > wire.encode(old) if old else len(known) < MAX_DEVICES):
            known[scorer] = score
    claims = Counter(device for device, _ in known)
    return {
        device if claims[device] == 1 else f"{device}/{id_suffix(node)}": score
        for (device, node), score in known.items()
    }


def pooled(scores: Sequence[DeviceScore]) -> Figures:
    """As if all held-out samples lay on one device: exact for means, and for what follows from counts."""
    classes: dict[str, ClassCounts] = {}
    for score in scores:
        for name, (true, predicted, correct) in score.figures.classes.items():
            so_far = classes.get(name, (0, 0, 0))
            classes[name] = (so_far[0] + true, so_far[1] + predicted, so_far[2] + correct)
    metrics = {}
    for name in dict.fromkeys(name for score in scores for name in score.figures.metrics):
        having = (score for score in scores if name in score.figures.metrics)
        metrics[name] = weighted_mean((score.figures.metrics[name], score.weight) for score in having)
    if classes:
        true, predicted, correct = map(sum, zip(*classes.values()))
        # Not precision and recall: a detector's are at the confidence that suits each device best.
        exact = {
            "f1": class_metrics((true, predicted, correct))["f1"],
            "macro_f1": macro_f1(classes.values()),
        }
        metrics.update({name: value for name, value in exact.items() if name in metrics})
    if "rmse" in metrics and metrics.get("mse", -1) >= 0:
        metrics["rmse"] = math.sqrt(metrics["mse"])
    errors = sum((Counter(score.figures.errors) for score in scores), Counter[int]())
    if errors:
        metrics["threshold"] = anomaly_threshold(errors)
    samples = sum(score.figures.samples for score in scores)
    return Figures(metrics, samples, classes, dict(errors), any(score.figures.seen for score in scores))


def anomaly_threshold(errors: Mapping[int, int]) -> float:
    """The upper edge of the bin in which NORMAL_SHARE of the errors is reached."""
    bins, wanted = sorted(errors), NORMAL_SHARE * sum(errors.values())
    reached = zip(bins, itertools.accumulate(errors[each] for each in bins))
    return float(2 ** (next(each for each, count in reached if count >= wanted) / BINS_PER_DOUBLING))


def baseline(figures: Figures) -> dict[str, float]:
    """What always guessing the commonest class, or the mean, would score on the same samples."""
    counts = [true for true, _, _ in figures.classes.values() if true]
    if "accuracy" in figures.metrics and counts:
        share = max(counts) / sum(counts)
        return {"accuracy": share, "macro_f1": 2 * share / (1 + share) / len(counts)}
    return {"mae": figures.metrics["baseline_mae"]} if {"mae", "baseline_mae"} <= set(figures.metrics) else {}


def class_metrics(counts: ClassCounts) -> dict[str, float]:
    true, predicted, correct = counts
    return {
        "precision": correct / max(predicted, 1),
        "recall": correct / max(true, 1),
        "f1": 2 * correct / max(true + predicted, 1),
    }


def macro_f1(classes: Iterable[ClassCounts]) -> float:
    """Over the classes that occur among the samples or the predictions."""
    values = [class_metrics(counts)["f1"] for counts in classes if any(counts)]
    return math.fsum(values) / max(len(values), 1)


def weighted_mean(values: Iterable[tuple[float, int]]) -> float:
    """Of values with their weights. A weight of 0 counts as 1."""
    weighted = [(value, max(weight, 1)) for value, weight in values]
    total = sum(weight for _, weight in weighted)
    return math.fsum(value * (weight / total) for value, weight in weighted)
