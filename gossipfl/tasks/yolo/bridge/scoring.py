"""Scores a detector with Ultralytics' validator, and counts its boxes by class."""

from __future__ import annotations

import contextlib
import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Collection, Iterator, Sequence

import torch

from gossipfl.protocol.scores import Figures, class_metrics
from gossipfl.tasks.yolo.bridge.dataset import CheckedDataset
from gossipfl.tasks.yolo.bridge.library import SCRATCH, ultralytics
from gossipfl.tasks.yolo.confusion import Confusion
from gossipfl.tasks.yolo.data.detection_set import LabelledImage
from gossipfl.tasks.yolo.growth import CLASS_OUTPUT

_SCORES = {"mAP50": "mAP50(B)", "mAP50-95": "mAP50-95(B)", "precision": "precision(B)", "recall": "recall(B)"}
_SCORES.update({"mask_mAP50": "mAP50(M)", "mask_mAP50-95": "mAP50-95(M)"})
_SILENT_LOGIT = -100.0


def score(
    model: Any,
    classes: Sequence[str],
    loader: Any,
    settings: Any,
    plots: Path | None = None,
    on_results: Callable[[dict[str, Any]], object] | None = None,
) -> tuple[Figures, Confusion]:
    """Leaves the model in evaluation mode. With no box to find, the figures are empty.

    The validator draws in the folder `plots`. `on_results` gets its own figures, with the loss's `parts`.
    """
    settings = copy.copy(settings)
    settings.plots = plots is not None
    kind = _SegmentationValidator if settings.task == "segment" else _DetectionValidator
    validator = kind(loader, plots or SCRATCH / "val", args=settings)
    validator.confusion = confusion = Confusion(classes)
    found = validator(_as_trainer(model, loader.dataset, settings))
    parts = [found.pop(name) for name in list(found) if name.startswith("part")]
    if on_results:
        on_results({**found, "parts": parts})
    counts = confusion.counts()
    boxes, predictions, correct = map(sum, zip(*counts.values()))
    if not boxes:
        return Figures(), confusion
    metrics = {
        name: float(found[f"metrics/{key}"]) for name, key in _SCORES.items() if f"metrics/{key}" in found
    }
    metrics.update(f1=class_metrics((boxes, predictions, correct))["f1"], val_loss=found["loss"])
    return Figures(metrics, validator.images, counts), confusion


def plain_loader(
    model: Any, images: Sequence[LabelledImage], classes: Sequence[str], settings: Any, *, may_vanish: bool
) -> Any:
    """For one pass, so with no cache and no workers. Its batches are those of the trainer's validation."""
    settings, batch, stride = copy.copy(settings), 2 * settings.batch, max(int(model.stride.max()), 32)
    settings.cache = False
    dataset = CheckedDataset(
        images, classes, settings, training=False, batch=batch, stride=stride, may_vanish=may_vanish
    )
    return torch.utils.data.DataLoader(dataset, batch, collate_fn=dataset.collate_fn)


@contextlib.contextmanager
def predicting_only(model: Any, labels: Collection[int]) -> Iterator[None]:
    """Silences the other outputs themselves. Dropped later, their boxes would have displaced wanted ones."""

    def silence(layer: Any, inputs: Any, logits: torch.Tensor) -> None:
        logits[:, [label for label in range(logits.shape[1]) if label not in labels]] = _SILENT_LOGIT

    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            if CLASS_OUTPUT.match(f"{name}.weight"):
                hooks.enter_context(layer.register_forward_hook(silence))
        yield


class _Counting:
    """Has a validator also fill in a `Confusion`, and count the images that could be read."""

    confusion: Confusion
    images = 0

    def update_metrics(self, predictions: Any, batch: dict[str, Any]) -> None:
        super().update_metrics(predictions, batch)  # type: ignore[misc]
        height, width = batch["img"].shape[2:]
        corners = ultralytics.utils.ops.xywh2xyxy(batch["bboxes"]).cpu() * torch.tensor([width, height] * 2)
        boxes, owners = torch.cat([corners, batch["cls"].cpu().view(-1, 1)], 1), batch["batch_idx"].cpu()
        for index, found in enumerate(predictions[0] if isinstance(predictions, tuple) else predictions):
            if isinstance(found, dict):  # in later releases
                found = torch.column_stack([found["bboxes"], found["conf"], found["cls"]])
            if batch["im_file"][index]:
                self.images += 1
                self.confusion.add(boxes[owners == index].numpy(), found[:, [0, 1, 2, 3, 5, 4]].cpu().numpy())


class _DetectionValidator(_Counting, ultralytics.models.yolo.detect.DetectionValidator):  # type: ignore[misc]
    """For boxes."""


class _SegmentationValidator(_Counting, ultralytics.models.yolo.segment.SegmentationValidator):  # type: ignore[misc]
    """For boxes and masks."""


def loss_parts(loss: Any) -> list[Any]:
    return list(loss.values() if isinstance(loss, dict) else loss)


def _as_trainer(model: Any, dataset: Any, settings: Any) -> SimpleNamespace:
    """What the validator reads of a trainer. Without one it would scan the data, and fuse the model.

    Without `amp` it scores in float32, as `yolo val` does. With it, 8.3 would halve the model in place.
    """
    device = next(model.parameters()).device
    batch = dataset.collate_fn([dataset[0]])
    batch = {key: value.to(device) for key, value in batch.items() if isinstance(value, torch.Tensor)}
    with torch.no_grad():  # the validator takes the form of the loss's parts from a past step
        loss_items = model.eval().loss({**batch, "img": batch["img"].float() / 255})[1]

    def total(loss: Any, prefix: str) -> dict[str, float]:
        parts = {f"part{index}": float(part) for index, part in enumerate(loss_parts(loss))}
        return {"loss": sum(parts.values()), **parts}

    return SimpleNamespace(
        amp=False,
        args=settings,
        data=dataset.data,
        device=device,
        ema=SimpleNamespace(ema=model),
        label_loss_items=total,
        loss_items=loss_items,
        stopper=SimpleNamespace(possible_stop=True),
        world_size=1,
    )
