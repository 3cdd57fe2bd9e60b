"""For each built-in task, what is minimised and what is scored."""

from __future__ import annotations

import math
from typing import Any, Iterable

import numpy as np
import torch
from torch import nn

from gossipfl.protocol.scores import BINS_PER_DOUBLING, MAX_BIN, Figures
from gossipfl.tasks.classify.sensors import Autoencoder, Unscale
from gossipfl.tasks.scores import Batch, Loss
from gossipfl.weights.tensor_bytes import Array


def loss_of(model: nn.Module) -> Loss:
    last = _last_layer(model)
    if isinstance(last, Unscale):
        return lambda output, target: ((output - target) / last.std).square().mean()
    return (lambda errors, _: errors.mean()) if isinstance(last, Autoencoder) else nn.functional.cross_entropy


def score_values(model: nn.Module, batches: Iterable[Batch]) -> Figures:
    """Of a regression or an anomaly model. Empty if there are no samples."""
    pairs = [torch.stack([model(*inputs), target]).cpu().double().numpy() for inputs, target in batches]
    if not pairs:
        return Figures()
    (output, target), last = np.concatenate(pairs, 1), _last_layer(model)
    if not isinstance(last, Unscale):
        return Figures({"error": float(output.mean())}, len(output), errors=_histogram(output))
    mse = float(np.square(output - target).mean())
    metrics = {"mae": float(np.abs(output - target).mean()), "rmse": math.sqrt(mse), "mse": mse}
    return Figures({**metrics, "baseline_mae": float(np.abs(target - float(last.mean)).mean())}, len(output))


def _last_layer(model: nn.Module) -> Any:
    return model[-1] if isinstance(model, nn.Sequential) else None


def _histogram(errors: Array) -> dict[int, int]:
    with np.errstate(all="ignore"):
        bins = np.nan_to_num(np.ceil(np.log2(errors) * BINS_PER_DOUBLING), nan=MAX_BIN).clip(
            -MAX_BIN, MAX_BIN
        )
    return {int(each): int(count) for each, count in zip(*np.unique(bins, return_counts=True))}
