"""Ultralytics' trainer, fed by us.

To it, all rounds on one set of data are one epoch that never ends. Between two of its batches the node mixes,
sets the learning rate, validates and finishes. So nothing that it does at the end of an epoch takes place: no
early stop, no recovery from last.pt, and no best.pt chosen by this node's own score.
"""

from __future__ import annotations

import copy
import random
import secrets
from functools import partial
from typing import Any, Callable, Iterator

import numpy as np
import torch

from gossipfl.tasks.loader_workers import start_worker
from gossipfl.tasks.yolo.bridge import cpu_kernels
from gossipfl.tasks.yolo.bridge.dataset import CheckedDataset
from gossipfl.tasks.yolo.bridge.detectors import InitialModel, first_output, with_classes
from gossipfl.tasks.yolo.bridge.ema import EmaAdapter
from gossipfl.tasks.yolo.bridge.library import ultralytics
from gossipfl.tasks.yolo.bridge.recipe import DetectorRecipe
from gossipfl.tasks.yolo.data.detection_set import DetectionSet

Batches = Iterator[Any]

_seed_worker = ultralytics.data.build.seed_worker


class FleetTrainer(ultralytics.models.yolo.detect.DetectionTrainer):  # type: ignore[misc]
    """A DetectionTrainer that takes its model, its images and each batch from us."""

    def __init__(
        self,
        settings: dict[str, Any],
        initial: InitialModel,
        data: DetectionSet,
        feed: Callable[[Batches], Batches],
        *,
        may_vanish: bool,
    ) -> None:
        """`feed` is handed endless shuffled batches, and yields those to train on."""
        self._initial, self._feed = initial, feed
        self.images, self.may_vanish = data, may_vanish
        self.optimizer: Any = None
        self.warm_up_steps_left = 0  # counted down by each step that the optimizer really takes
        threads = torch.get_num_threads()
        super().__init__(overrides={**settings, "warmup_epochs": 0.0, "close_mosaic": 0})
        torch.set_num_threads(threads)  # it sets its own number, whatever OMP_NUM_THREADS says
        if not self.args.single_cls:  # the resolved data.yaml has the order of the label files
            self.data.update(names=dict(enumerate(data.classes)), nc=len(data.classes))
        if self.args.classes is not None:  # so has this setting
            kept = {
                name for label, name in enumerate(data.label_names) if label in np.ravel(self.args.classes)
            }
            self.args.classes = [label for label, name in enumerate(data.classes) if name in kept]
        # 8.3 takes CUDA_VISIBLE_DEVICES=0,1 for an order to start DDP, and never makes the GPU current.
        self.args.device, self.ddp, self.world_size = str(self.device), False, int(self.device.type == "cuda")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        cpu_kernels.hide_channels_last(self.args, self.device)
        ultralytics.engine.trainer.check_amp = _half_precision_works
        ultralytics.data.build.seed_worker = partial(start_worker, _seed_worker)

    def shared_model(self) -> tuple[EmaAdapter, tuple[str, ...], str]:
        """The model's adapter, classes and recipe. They exist once `train()` has asked for a batch."""
        adapter = EmaAdapter(self.model, self.optimizer, self.ema, self.scaler)
        recipe = DetectorRecipe(self.args.imgsz, self._initial.architecture)
        return adapter, self.classes, recipe.to_json()

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.data["names"].values())

    def close(self) -> None:
        """Ends the loaders' workers. At exit, they and the thread that pins their batches print errors."""
        for name in ("train_loader", "test_loader"):
            batches: Any = getattr(getattr(self, name, None), "iterator", None)
            if hasattr(batches, "_shutdown_workers"):
                batches._shutdown_workers()
        torch.multiprocessing.reductions.shared_cache.clear()  # so does each batch, with torch 1.11
        self.train_loader: Any = None  # its cache makes room for the next trainer's

    def setup_model(self) -> None:
        architecture = with_classes(self._initial.architecture, self.data["nc"])
        self.model = self.get_model(cfg=architecture, weights=self._initial.weights, verbose=False)

    def build_optimizer(self, *given: Any, **named: Any) -> Any:
        """8.4.14 to 8.4.120 ask again after halving the batch. The first stays: the node holds it."""
        built = super().build_optimizer(*given, **named)
        kept = self.optimizer or built
        for group, wanted in zip(kept.param_groups, built.param_groups):
            group["weight_decay"] = wanted["weight_decay"]  # it depends on the batch size
        cpu_kernels.fuse_adam(kept, self.device)
        return kept

    def optimizer_step(self) -> None:
        """The AMP scaler skips a step that overflows and lowers its scale, which takes a sync to read."""
        scale = self.scaler.get_scale() if self.warm_up_steps_left else None
        super().optimizer_step()
        if scale is not None and self.scaler.get_scale() >= scale:
            self.warm_up_steps_left -= 1

    def preprocess_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch = super().preprocess_batch(batch)
        return {**batch, "img": cpu_kernels.to_channels_last(batch["img"], self.args)}

    def build_dataset(self, img_path: str, mode: str = "train", batch: int | None = None) -> Any:
        training = mode == "train"
        images = self.images.train if training else self.images.val
        form = {"training": training, "batch": batch, "stride": self.stride, "may_vanish": self.may_vanish}
        return CheckedDataset(images, self.classes, self.args, **form)

    def get_dataloader(
        self, dataset_path: str, batch_size: int = 16, rank: int = 0, mode: str = "train"
    ) -> Any:
        loader = super().get_dataloader(dataset_path, batch_size, rank, mode)
        if mode != "train":
            return loader
        # --seed has fixed the initial weights. From here on, nodes with the same images must shuffle apart.
        seed = secrets.randbits(32)
        for reseed in (loader.generator.manual_seed, random.seed, np.random.seed):
            reseed(seed)
        loader.reset()
        return _LoaderProxy(loader, self._feed)


class FleetSegmentationTrainer(FleetTrainer, ultralytics.models.yolo.segment.SegmentationTrainer):  # type: ignore[misc]
    """The same for masks."""


class _LoaderProxy:
    """Stands in for the training loader: one endless epoch, passed through `feed`."""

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
        """Turns mosaic augmentation off, or on again if a new node's data has lengthened the run."""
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
        output = first_output(copy.deepcopy(model).eval()(torch.rand(2, 3, 256, 256, device=device)))
    works = bool(output.isfinite().all())
    if not works:
        ultralytics.utils.LOGGER.warning("This GPU gives NaN in float16, so training is in float32.")
    return works
