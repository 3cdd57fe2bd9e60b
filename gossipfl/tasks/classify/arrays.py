"""Training and scoring a classifier on arrays that are already in memory."""

from __future__ import annotations

import math
from typing import Any, Iterator, Sequence

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from gossipfl.data.source import Data
from gossipfl.node.model.enrolment import Evaluation
from gossipfl.options.definitions import DEFAULT_BATCH, TaskOptions
from gossipfl.tasks.batch_size import BatchSize
from gossipfl.tasks.classify.augment import augmented
from gossipfl.tasks.classify.models import to_input
from gossipfl.tasks.classify.objectives import loss_of, score_values
from gossipfl.tasks.devices import to_device
from gossipfl.tasks.loop import Task
from gossipfl.tasks.scores import Batch, score
from gossipfl.weights.tensor_bytes import Array

_PHOTO_BATCH = 16
_LEAST_BATCH, _LEAST_FOR_BATCH_NORM = 4, 8
_EVALUATION_VALUES = 2**18  # per batch: many small inputs, or as few large ones as in training


def array_task(
    model: nn.Module,
    optimizer: Any,
    data: Data,
    classes: Sequence[str],
    options: TaskOptions,
    *,
    photos: bool = False,
) -> Task:
    """`photos` is for a pretrained model, which is mostly given few of them."""
    fixed = options.batch or (_PHOTO_BATCH if photos else None)
    batch_size, device, loss = fixed or DEFAULT_BATCH, next(model.parameters()).device, loss_of(model)
    normalised = any(getattr(layer, "track_running_stats", False) for layer in model.modules())
    sizes = BatchSize(fixed or (_LEAST_FOR_BATCH_NORM if normalised else _LEAST_BATCH), batch_size)

    def batches() -> Iterator[Batch]:
        rng = np.random.default_rng()  # unseeded, so that nodes with the same data shuffle differently
        order = np.empty(0, np.int64)
        while True:
            # A lone sample goes in twice, as BatchNorm refuses a batch of one.
            size = min(sizes.current, max(len(data.train_y), 2))
            while len(order) < size:  # batches run on across passes, so that none is left short
                order = np.concatenate([order, rng.permutation(len(data.train_y))])
            inputs, target = _batch(data.train_x[order[:size]], data.train_y[order[:size]], device)
            yield [augmented(inputs[0])] if photos and not options.no_augment else inputs, target
            order = order[size:]

    def evaluate(among: Sequence[str] | None) -> Evaluation:
        held_out = in_order(data.val_x, data.val_y, batch_size, device)
        found = (
            score(model, held_out, loss, classes, among).evaluation(classes)
            if classes
            else Evaluation(score_values(model, held_out))
        )
        return Evaluation(replace(found.figures, seen=data.seen), found.correct)

    return Task(
        model,
        optimizer,
        loss,
        len(data.train_y),
        batches,
        evaluate,
        tuple(classes),
        data_id=data.data_id,
        sample_ids=data.sample_ids,
        batch_size=sizes,
        mixed_precision=data.train_x.dtype == np.uint8,  # a table's model is too small to gain
    )


def in_order(x: Array, y: Array, batch_size: int, device: torch.device) -> Iterator[Batch]:
    size = max(batch_size, _EVALUATION_VALUES // math.prod(x.shape[1:]))
    for start in range(0, len(y), size):
        yield _batch(x[start : start + size], y[start : start + size], device)


def _batch(x: Array, y: Array, device: torch.device) -> Batch:
    return (to_input(x, device),), to_device(torch.from_numpy(y), device)
