"""`gossipfl evaluate` for a detector."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from gossipfl.data.names import some_quoted
from gossipfl.data.notes import Notes
from gossipfl.data.split import Share
from gossipfl.errors import UsageError
from gossipfl.protocol.scores import Figures
from gossipfl.store.model_file import ModelFile
from gossipfl.tasks.yolo.bridge.detectors import Detector, open_detector, rebuild
from gossipfl.tasks.yolo.bridge.library import checked_settings
from gossipfl.tasks.yolo.bridge.recipe import DetectorRecipe, checked_architecture, task_of
from gossipfl.tasks.yolo.bridge.scoring import plain_loader, score
from gossipfl.tasks.yolo.data.detection_set import DetectionSet
from gossipfl.tasks.yolo.data.finding import find_detection_set
from gossipfl.tasks.yolo.data.reader import DetectionReader
from gossipfl.tasks.yolo.growth import CLASS_OUTPUT, grow
from gossipfl.tasks.yolo.settings import BATCH

_SINGLE_CLASS = ("item",)  # of a model trained with single_cls


def evaluate(
    model_path: Path, data_path: Path, device: torch.device, notes: Notes | None = None
) -> tuple[Figures, list[list[int]]]:
    """The figures on a data.yaml's validation images, and the confusion matrix.

    Its rows are true classes and its columns predicted ones, as in `Figures.classes`, with the background
    last. Classes are matched by name. The boxes of one that the model lacks count as missed.
    """
    file = find_detection_set(data_path, boxes=True)
    if file is None:
        raise UsageError(
            f"{model_path} is a detector, so --data must name a data.yaml or the like, not {data_path}."
        )
    detector = open_detector(model_path)
    task = task_of(detector.model.yaml)
    names, images, found = DetectionReader(file, Share(), outlines=task == "segment").read_to_score()
    classes = known = tuple(detector.model.names.values())
    single = known == _SINGLE_CLASS
    if not single:
        if not set(known) & set(names):
            raise UsageError(
                f"{model_path} has the classes {some_quoted(known)}, and {file} has none of them: "
                f"{some_quoted(names)}."
            )
        lacking = tuple(name for name in dict.fromkeys(names) if name not in known)
        found.add("The model lacks classes, whose boxes count as missed", *lacking)
        classes += lacking
        images = DetectionSet(names, [], images, "", found, names).for_classes(classes).val
    if notes:
        notes.merge(found)
    model = (detector.model if classes == known else _with_classes(detector, classes)).float().to(device)
    model.args = settings = checked_settings(
        {"imgsz": detector.imgsz, "batch": BATCH, "plots": False, "single_cls": single, "task": task}
    )
    model.criterion = None  # a checkpoint's own may be for another device
    try:
        loader = plain_loader(model, images, classes, settings, may_vanish=False)
        figures, confusion = score(model, classes, loader, settings)
    except OSError as error:
        raise UsageError(f"Cannot read an image of {file}: {error}.") from None
    return figures, confusion.rows()


def _with_classes(detector: Detector, classes: tuple[str, ...]) -> Any:
    model = detector.model
    recipe = DetectorRecipe(detector.imgsz, checked_architecture(model.yaml)).to_json()
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    shapes = {
        name: (len(classes), *array.shape[1:]) if CLASS_OUTPUT.match(name) else array.shape
        for name, array in tensors.items()
    }
    old = ModelFile(tensors, tuple(model.names.values()), recipe)
    return rebuild(ModelFile(grow(old, classes, recipe, shapes), classes, recipe)).model
