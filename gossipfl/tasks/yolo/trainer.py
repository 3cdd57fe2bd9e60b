"""Ultralytics' trainer, fed by us.

To it, the whole run is one epoch that never ends. Between two of its batches the node mixes, sets the
learning rate, validates and finishes. So nothing that it does at the end of an epoch takes place: no early
stop, no recovery from last.pt, and no best.pt chosen by this node's own score.
"""

from __future__ import annotations

import copy
import random
import secrets
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch

from gossipfl.tasks.yolo.detection_set import DetectionSet, Picture
from gossipfl.tasks.yolo.detectors import Origin, with_classes
from gossipfl.tasks.yolo.library import ultralytics

Batches = Iterator[Any]


class FleetTrainer(ultralytics.models.yolo.detect.DetectionTrainer):  # type: ignore[misc]
    def __init__(
        self, settings: dict[str, Any], origin: Origin, data: DetectionSet, feed: Callable[[Batches], Batches]
    ) -> None:
        """`feed` is handed endless shuffled batches, and yields those to train on."""
        self._origin, self._set, self._feed = origin, data, feed
        threads = torch.get_num_threads()
        super().__init__(overrides={**settings, "warmup_epochs": 0.0, "close_mosaic": 0})
        torch.set_num_threads(threads)  # it sets its own number, whatever OMP_NUM_THREADS says
        ultralytics.engine.trainer.check_amp = _half_precision_works

    def setup_model(self) -> None:
        architecture = with_classes(self._origin.architecture, self.data["nc"])
        self.model = self.get_model(cfg=architecture, weights=self._origin.weights, verbose=False)

    def build_dataset(self, img_path: str, mode: str = "train", batch: int | None = None) -> Any:
        training, args = mode == "train", self.args
        return _Pictures(
            self._set.train if training else self._set.val,
            img_path=img_path,
            data=self.data,
            hyp=args,
            augment=training,
            rect=args.rect or not training,
            pad=0.0 if training else 0.5,
            batch_size=batch,
            stride=self.stride,
            **{name: getattr(args, name) for name in ("imgsz", "cache", "single_cls", "classes")},
        )

    def get_dataloader(
        self, dataset_path: str, batch_size: int = 16, rank: int = 0, mode: str = "train"
    ) -> Any:
        loader = super().get_dataloader(dataset_path, batch_size, rank, mode)
        if mode != "train":
            return loader
        # The seed has made the first weights. From here on, nodes with the same images must differ.
        seed = secrets.randbits(32)
        for reseed in (loader.generator.manual_seed, random.seed, np.random.seed):
            reseed(seed)
        loader.reset()
        return _FedLoader(loader, self._feed)


class _Pictures(ultralytics.data.dataset.YOLODataset):  # type: ignore[misc]
    """Images that have been checked already. Its own scan would write, and unpickle, a cache beside them."""

    def __init__(self, pictures: Sequence[Picture], **settings: Any) -> None:
        self._pictures = pictures
        super().__init__(**settings)

    def get_img_files(self, img_path: str) -> list[str]:
        return [str(picture.path) for picture in self._pictures]

    def get_labels(self) -> list[dict[str, Any]]:
        form = {"keypoints": None, "normalized": True, "bbox_format": "xywh"}
        return [
            {
                "im_file": str(picture.path),
                "shape": picture.shape,
                "cls": picture.boxes[:, :1].copy(),
                "bboxes": picture.boxes[:, 1:].copy(),
                "segments": [],
                **form,
            }
            for picture in self._pictures
        ]


class _FedLoader:
    def __init__(self, loader: Any, feed: Callable[[Batches], Batches]) -> None:
        self._loader, self._feed = loader, feed
        self._with_mosaic = loader.dataset.transforms

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Batches:
        return self._feed(self._endless())

    def use_mosaic(self, wanted: bool, settings: Any) -> None:
        """It comes back if a new node's data puts the end of the run off."""
        images = self._loader.dataset
        if wanted == (images.transforms is self._with_mosaic):
            return
        if wanted:
            images.transforms = self._with_mosaic
        else:
            images.close_mosaic(copy.copy(settings))
        self._loader.reset()  # workers hold their own copies, and batches that they made ahead
        self._pass = iter(self._loader)

    def _endless(self) -> Batches:
        self._pass = iter(self._loader)
        while True:
            batch = next(self._pass, None)
            if batch is None:
                self._pass = iter(self._loader)
            else:
                yield batch


def _half_precision_works(model: Any) -> bool:
    """In place of Ultralytics' check, which downloads a model. A GPU that fails it gives NaN in float16."""
    device = next(model.parameters()).device
    if device.type != "cuda":
        return False
    with torch.no_grad(), torch.autocast("cuda"):
        output = copy.deepcopy(model).eval()(torch.rand(2, 3, 256, 256, device=device))[0]
    return bool(output.isfinite().all())
