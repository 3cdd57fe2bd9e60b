"""Durations, sizes and scores, formatted for people."""

from __future__ import annotations

from typing import Mapping

_ONLY_FOR_POOLING = ("baseline_mae",)
_NAMES = {"accuracy": "accuracy", "macro_f1": "macro-F1", "val_loss": "loss"}


def duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {whole} s" if minutes else f"{whole} s"


def size(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:.1f} {name}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def metric_name(metric: str) -> str:
    return _NAMES.get(metric, metric)


def score_format(metric: str) -> str:
    return ".1%" if metric == "accuracy" else ".3g"


def scores(metrics: Mapping[str, float]) -> str:
    return ", ".join(
        f"{metric_name(name)} {value:{score_format(name)}}"
        for name, value in metrics.items()
        if name not in _ONLY_FOR_POOLING
    )
