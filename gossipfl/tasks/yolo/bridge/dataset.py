"""Our checked images as one of Ultralytics' datasets."""

from __future__ import annotations

import contextlib
import io
import random
from typing import Any, Sequence

import numpy as np

from gossipfl.tasks.yolo.bridge.library import SCRATCH, cv2, ultralytics
from gossipfl.tasks.yolo.data.detection_set import LabelledImage

_NO_FILE = SCRATCH / "none.npy"
_UNREADABLE = (OSError, cv2.error)
_GREY = 114  # what Ultralytics pads images with


class ImagesGone(Exception):
    """Most of the training images can no longer be read."""


class CheckedDataset(ultralytics.data.dataset.YOLODataset):  # type: ignore[misc]
    """A dataset of images that we have checked. Ultralytics' scan would write, and unpickle, a cache.

    If they `may_vanish`, one that cannot be read is no error. Training takes another in its place, and
    scoring gets a blank image with no boxes and an empty `im_file`.
    """

    def __init__(
        self,
        images: Sequence[LabelledImage],
        classes: Sequence[str],
        settings: Any,
        *,
        training: bool,
        batch: int | None,
        stride: int,
        may_vanish: bool,
    ) -> None:
        self._images, self._may_vanish = images, may_vanish
        self._unreadable: set[int] = set()
        self._blank = False
        given = {
            "img_path": "",
            "data": {"names": dict(enumerate(classes)), "nc": len(classes), "channels": 3},
            "hyp": settings,
            "augment": training,
            "rect": settings.rect or not training,
            "pad": 0.0 if training else 0.5,
            "batch_size": batch,
            "stride": stride,
            **{name: getattr(settings, name) for name in ("imgsz", "single_cls", "classes", "task")},
        }
        with contextlib.redirect_stdout(io.StringIO()):  # caching draws a progress bar, verbose or not
            try:
                super().__init__(**given, cache=settings.cache)
            except _UNREADABLE:
                if not may_vanish:
                    raise
                super().__init__(**given, cache=False)

    def get_image_and_label(self, index: int) -> Any:
        chosen = index
        while True:
            try:
                sample = super().get_image_and_label(chosen)
            except _UNREADABLE:
                if not self._may_vanish:
                    raise
                if not self.augment:
                    return self._blank_sample(index)
                self._unreadable.add(chosen)
                if 2 * len(self._unreadable) > len(self):
                    raise ImagesGone from None
                chosen = random.randrange(len(self))
            else:
                self._unreadable.discard(chosen)
                if self.rect:
                    sample["rect_shape"] = self.batch_shapes[self.batch[index]]
                return sample

    def load_image(self, index: int, *more: Any, **named: Any) -> Any:
        if self._blank:
            shape = (self.imgsz, self.imgsz)
            return np.full((*shape, 3), _GREY, np.uint8), shape, shape
        if self.cache != "disk":  # or a NAME.npy beside the image is read in its place, rewritten or deleted
            self.npy_files[index] = _NO_FILE
        return super().load_image(index, *more, **named)

    def get_img_files(self, img_path: str) -> list[str]:
        return [str(image.path) for image in self._images]

    def get_labels(self) -> list[dict[str, Any]]:
        return [_label(str(image.path), image.shape, image.boxes, image.outlines) for image in self._images]

    def _blank_sample(self, index: int) -> Any:
        label, self._blank = self.labels[index], True
        self.labels[index] = _label("", (self.imgsz, self.imgsz), np.zeros((0, 5), np.float32))
        try:
            return super().get_image_and_label(index)
        finally:
            self.labels[index], self._blank = label, False


def _label(file: str, shape: tuple[int, int], boxes: Any, outlines: Sequence[Any] = ()) -> dict[str, Any]:
    return {
        "im_file": file,
        "shape": shape,
        "cls": boxes[:, :1].copy(),
        "bboxes": boxes[:, 1:].copy(),
        "segments": [outline.copy() for outline in outlines],
        "keypoints": None,
        "normalized": True,
        "bbox_format": "xywh",
    }
