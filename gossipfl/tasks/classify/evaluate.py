"""Scoring a trained built-in model on labelled data."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from gossipfl.data.detect import open_source
from gossipfl.data.growth import missing
from gossipfl.data.holdout import HOLD_OUT_FILE, HoldOut
from gossipfl.data.names import quoted, some_quoted
from gossipfl.data.notes import Notes
from gossipfl.data.reading import Reading
from gossipfl.errors import UsageError
from gossipfl.options.definitions import DEFAULT_BATCH
from gossipfl.protocol.scores import Figures
from gossipfl.store.folder import model_file_at
from gossipfl.tasks.classify.arrays import in_order
from gossipfl.tasks.classify.objectives import score_values
from gossipfl.tasks.classify.predict import load_classifier
from gossipfl.tasks.scores import score


def evaluate(
    model_path: Path, data_path: Path, label: str | None, device: torch.device, notes: Notes
) -> tuple[Figures, list[list[int]], str]:
    """The figures, the confusion matrix in the order of their classes, and which samples were used.

    The samples of a class that the model lacks count as wrong.
    """
    file = model_file_at(model_path)
    model, recipe, known = load_classifier(file)
    reading = Reading(scoring=True, task=recipe.task)
    reading.recipe = recipe
    source = open_source(data_path, label=label or recipe.label or None, reading=reading)
    source.check_fits(recipe)
    lacking = missing(source.classes, known)
    if known and len(lacking) == len(source.classes):
        raise UsageError(
            f"{file} has the classes {some_quoted(known)}, and {data_path} has none of them: "
            f"{some_quoted(lacking)}."
        )
    notes.add("The model lacks classes, whose samples count as wrong", *map(quoted, lacking))
    classes = (*known, *lacking)
    used = source.select_for_scoring(_hold_out_beside(file), recipe)
    data = source.load(recipe, classes)
    notes.merge(source.warnings)
    if not len(data.val_y):
        raise UsageError(" ".join([f"Found nothing to score in {data_path}.", *notes.lines()]))

    if not known:
        with torch.no_grad():
            return (
                score_values(
                    model.to(device).eval(), in_order(data.val_x, data.val_y, DEFAULT_BATCH, device)
                ),
                [],
                used,
            )

    def loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(output, target.clamp(max=len(known) - 1))

    with torch.no_grad():
        scored = score(model.to(device).eval(), in_order(data.val_x, data.val_y, DEFAULT_BATCH, device), loss)
    figures = scored.evaluation(classes).figures
    metrics = dict(figures.metrics)
    if np.any(data.val_y >= len(known)):
        del metrics["val_loss"]  # it is infinite
    counts = {name: figures.classes.get(name, (0, 0, 0)) for name in classes}
    return Figures(metrics, figures.samples, counts), scored.confusion_matrix(len(classes)), used


def _hold_out_beside(file: Path) -> HoldOut | None:
    """That of the state folder in which the model lies, as its current version or an earlier one."""
    for folder in list(file.absolute().parents)[:2]:
        with suppress(ValueError):
            if found := HoldOut.read(folder / HOLD_OUT_FILE):
                return found
    return None
