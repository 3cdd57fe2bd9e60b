"""Using a trained built-in model on new images or rows."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import torch
from torch import nn

from gossipfl.data.names import some_quoted
from gossipfl.data.notes import Notes
from gossipfl.data.recipe import ANOMALY, CLASSIFY, Recipe
from gossipfl.data.unlabelled import read_batches
from gossipfl.errors import UsageError
from gossipfl.store.files import sha256_of
from gossipfl.store.folder import VERSIONS, model_file_at, read_whole_model
from gossipfl.store.versions import VersionStore
from gossipfl.tasks.classify.models import build_model, load_weights, to_input


@dataclass(frozen=True)
class Prediction:
    """The most likely class of one image or table row."""

    source: str  # an image's path, or FILE:LINE
    label: str
    confidence: float


@dataclass(frozen=True)
class Value:
    """A regression's output for one table row."""

    source: str
    value: float


@dataclass(frozen=True)
class Verdict:
    """Whether one table row is unusual."""

    source: str
    label: str  # "anomaly" or "normal"
    score: float  # its error over the threshold


@dataclass(frozen=True)
class Predictions:
    """All predictions, with warnings about the inputs that were skipped."""

    rows: list[Any]
    notes: list[str]


def predict(
    model_path: Path, inputs: Sequence[Path], device: str = "cpu", threshold: float | None = None
) -> Predictions:
    """`model_path` is a model.safetensors, or the folder that holds one."""
    model, recipe, classes = load_classifier(model_file_at(model_path))
    model.to(device).eval()
    notes = Notes()
    if threshold and recipe.task != ANOMALY:
        raise UsageError(f"--threshold is for --task anomaly, and {model_path} is not. Drop it.")
    if recipe.task == ANOMALY and not (threshold := threshold or stored_threshold(model_file_at(model_path))):
        raise UsageError(
            f"The threshold of {model_path} is in its run's folder, not in the file. "
            "Name that folder with --model, or pass the --threshold that `gossipfl versions` shows."
        )
    rows = []
    with torch.no_grad():
        for sources, x in read_batches(inputs, recipe, notes):
            rows += as_rows(sources, model(to_input(x, device)), classes, threshold)
    if not rows:
        raise UsageError(" ".join(["Found nothing to predict.", *notes.lines()]))
    return Predictions(rows, notes.lines())


def as_rows(
    sources: Sequence[str], output: torch.Tensor, classes: Sequence[str], threshold: float | None
) -> list[Any]:
    if classes:
        confidences, best = (each.tolist() for each in output.softmax(1).max(1))
        return [Prediction(source, classes[i], each) for source, i, each in zip(sources, best, confidences)]
    if threshold:
        scores = zip(sources, (output / threshold).tolist())
        return [Verdict(source, "normal" if score <= 1 else "anomaly", score) for source, score in scores]
    return list(map(Value, sources, output.tolist()))


def stored_threshold(file: Path) -> float | None:
    """The fleet sets it once the model is fixed, so it is in the record of that version."""
    sha256 = sha256_of(file)
    found = (VersionStore(folder).get(sha256) for folder in (file.parent / VERSIONS, file.parent))
    return next((version.figures().metrics.get("threshold") for version in found if version), None)


def load_classifier(path: Path) -> tuple[nn.Module, Recipe, tuple[str, ...]]:
    file = read_whole_model(path)
    if not file.recipe:
        raise UsageError(
            f"{path} comes from a task file or your own loop, so gossipfl cannot rebuild its model. "
            "Name the task file too, or pass the file's tensors to load_state_dict."
        )
    try:
        recipe = Recipe.from_json(file.recipe)
        if bool(file.classes) != (recipe.task == CLASSIFY):
            raise UsageError("Its classes do not fit its task.")
        model = build_model(recipe, len(file.classes))
    except UsageError as error:
        raise UsageError(f"Cannot use {path}. {error}") from None
    expected = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    found = {name: array.shape for name, array in file.tensors.items()}
    if differing := sorted({name for name, _ in expected.items() ^ found.items()}):
        raise UsageError(
            f"The tensors in {path} do not fit its {recipe.model} model: {some_quoted(differing, 3)}."
            + " After --private, name the run's folder on a device." * (found.keys() < expected.keys())
        )
    # As float32, the models' own type, since an older torch takes no unsigned integers.
    with np.errstate(over="ignore"):
        state = {name: np.asarray(array, np.float32) for name, array in file.tensors.items()}
    if non_finite := [name for name, array in state.items() if not np.isfinite(array).all()]:
        raise UsageError(f"{path} holds values that are not finite, in {some_quoted(non_finite, 3)}.")
    load_weights(model, state, path)
    return model, recipe, file.classes
