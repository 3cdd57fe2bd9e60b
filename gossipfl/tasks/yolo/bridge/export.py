"""A detector as ONNX, written by Ultralytics' exporter so that tools made for YOLO take the file."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import torch

from gossipfl.data.files import list_files
from gossipfl.data.images import pixels
from gossipfl.data.notes import Notes
from gossipfl.errors import UsageError
from gossipfl.tasks.export.exportable import MAX_SAMPLES, OPSET, Exportable, evenly_spaced, quiet_conversion
from gossipfl.tasks.yolo.bridge.detectors import first_output, open_detector
from gossipfl.tasks.yolo.bridge.library import ultralytics
from gossipfl.tasks.yolo.data.detection_set import RESOLVED_YAML
from gossipfl.tasks.yolo.data.finding import find_detection_set
from gossipfl.tasks.yolo.data.formats import list_set
from gossipfl.tasks.yolo.predict import read_image
from gossipfl.weights.tensor_bytes import Array

_MAX_PIXELS = 32 * 416 * 416  # of all samples together


def exportable_detector(model_path: Path, data: Path | None, notes: Notes) -> Exportable:
    detector = open_detector(model_path)
    model, side = detector.model.eval(), detector.imgsz
    with quiet_conversion("Ultralytics"):
        # Its own choice of opset can be so new that onnxruntime refuses the int8 file.
        stock = detector.as_yolo()
        file = Path(stock.export(format="onnx", imgsz=side, opset=OPSET, simplify=False, device="cpu"))
    if data:
        samples = _samples(data, side, notes)
    else:
        try:
            folder = model_path.parent.parent if model_path.suffix == ".pt" else model_path.parent
            samples = _samples(folder / RESOLVED_YAML, side, Notes())
        except UsageError:
            samples = []  # the model has been copied away from its run, or the images have gone

    def differences(x: Array, output: Array) -> dict[str, float]:
        # A head that needs no NMS gives corners, score and class. A mask's coefficients come last in either.
        final_boxes = output.shape[-1] == 6 + getattr(model.model[-1], "nm", 0)
        if final_boxes != getattr(model, "end2end", False):
            model.end2end = final_boxes
        with torch.no_grad():
            expected = first_output(model(torch.from_numpy(x))).numpy()
        if final_boxes:  # boxes with nearly equal scores may swap places
            return {"scores": float(np.abs(expected - output)[..., 4].max())}
        gaps = np.abs(expected - output)[:, : 4 + len(model.names)]
        scores = expected[:, 4 : gaps.shape[1]].max(1, keepdims=True)
        confident = scores >= min(0.25, scores.max())  # the best box at least, or none might be compared
        return {"scores": float(gaps[:, 4:].max()), "boxes": float((gaps[:, :4] * confident).max() / side)}

    noise = np.random.RandomState(0).rand(1, 3, side, side).astype(np.float32)
    return Exportable(file.read_bytes(), samples, noise, differences)


def _samples(data: Path, side: int, notes: Notes) -> list[Array]:
    most = min(max(_MAX_PIXELS // side**2, 8), MAX_SAMPLES)
    if detection_set := find_detection_set(data):
        # From both splits: a node's own images may lack classes, whose features int8 would then cut off.
        found = list_set(detection_set, notes)
        files = [each.image for split in (found.train, found.val) for each in evenly_spaced(split, most // 2)]
    elif os.path.isdir(data):
        files = [data / name for name in list_files(data, notes) if pixels.is_image_name(name)]
    else:
        files = [data]
    fit = ultralytics.data.augment.LetterBox((side, side))
    samples = []
    for file in evenly_spaced(files, most):
        try:
            samples.append(fit(image=read_image(file))[None, ..., ::-1].transpose(0, 3, 1, 2))
        except pixels.UnreadableImage as error:
            notes.add("Skipped unreadable images", f"{file} ({error})")
    if not samples:
        raise UsageError(" ".join([f"--data {data} holds no image that can be read.", *notes.lines()]))
    return [np.ascontiguousarray(sample, np.float32) / 255 for sample in samples]
