"""Using a trained built-in model on new images or rows."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

import numpy as np
import torch
from torch import nn

from gossipfl.data.names import some_quoted
from gossipfl.data.notes import Notes
from gossipfl.data.recipe import Recipe
from gossipfl.data.unlabelled import read_batches
from gossipfl.errors import UsageError
from gossipfl.store.folder import model_file_at, read_whole_model
from gossipfl.tasks.classify.models import build_model, load_weights, to_input


@dataclass(frozen=True)
class Prediction:
    """The most likely class of one image or table row."""

    source: str  # an image's path, or FILE:LINE
    label: str
    confidence: float


@dataclass(frozen=True)
class Predictions:
    """All predictions, with warnings about the inputs that were skipped."""

    rows: list[Prediction]
    notes: list[str]


def predict(model_path: Path, inputs: Sequence[Path], device: str = "cpu") -> Predictions:
    """`model_path` is a model.safetensors, or the folder that holds one."""
    model, recipe, classes = load_classifier(model_file_at(model_path))
    model.to(device).eval()
    notes = Notes()
    rows = []
    with torch.no_grad():
        for sources, x in read_batches(inputs, recipe, notes):
            confidences, best = model(to_input(x, device)).softmax(1).max(1)
            for source, index, confidence in zip(sources, best.tolist(), confidences.tolist()):
                rows.append(Prediction(source, classes[index], confidence))
    if not rows:
        raise UsageError(" ".join(["Found nothing to predict.", *notes.lines()]))
    return Predictions(rows, notes.lines())


def load_classifier(path: Path) -> tuple[nn.Module, Recipe, tuple[str, ...]]:
    file = read_whole_model(path)
    if not file.recipe or not file.classes:
        raise UsageError(
            f"{path} comes from a task file or your own loop, so gossipfl cannot rebuild its model. "
            "Build the model yourself and pass the file's tensors to load_state_dict."
        )
    try:
        recipe = Recipe.from_json(file.recipe)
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
