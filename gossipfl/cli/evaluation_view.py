"""What `gossipfl evaluate` prints."""

from __future__ import annotations

import json
import math
from typing import Sequence

import click

from gossipfl.cli import words
from gossipfl.cli.printing import console, say, table
from gossipfl.protocol.scores import Figures, class_metrics

_MAX_MATRIX_SIDE = 30  # a wider one fits no terminal


def show_evaluation(figures: Figures, matrix: Sequence[Sequence[int]], used: str, *, as_json: bool) -> None:
    """The matrix follows the order of the figures' classes. A detector's has the background last."""
    classes = {
        name: {"samples": counts[0], **class_metrics(counts)} for name, counts in figures.classes.items()
    }
    labels = [*classes, "background"][: len(matrix)]
    if as_json:
        metrics = {name: value if math.isfinite(value) else None for name, value in figures.metrics.items()}
        report = {"metrics": metrics, "samples": figures.samples, "used": used, "classes": classes}
        click.echo(json.dumps({**report, "labels": labels, "confusion_matrix": matrix}, indent=2))
        return
    say(f"Data     {words.counted(figures.samples, 'sample')}: {used}")
    say(f"Scores   {words.scores(figures.metrics) or 'none, as there is no box to find'}")
    if not classes:
        return
    say("")
    rows = [
        [
            f"{i} {name}",
            f"{found['samples']:,}",
            *(f"{found[key]:.1%}" for key in ("precision", "recall", "f1")),
        ]
        for i, (name, found) in enumerate(classes.items())
    ]
    console().print(table(["Class", "Samples", "Precision", "Recall", "F1"], rows, range(1, 5)))
    say("")
    if len(matrix) > _MAX_MATRIX_SIDE:
        say("For the confusion matrix, add --json.")
        return
    rows = [[f"{i} {label}", *map(str, row)] for i, (label, row) in enumerate(zip(labels, matrix))]
    titles = ["True \\ predicted", *map(str, range(len(matrix)))]
    console().print(table(titles, rows, range(1, len(titles))))
