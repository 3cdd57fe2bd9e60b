"""Holding BatchNorm layers at the fleet's statistics, late in a run on skewed data.

BatchNorm normalises each batch by its own statistics. Where nodes see different classes, each thus trains a
different function, and their mean fits none. So for the last part of the budget such nodes put the layers
in evaluation mode, and mixing then makes the running statistics the same everywhere.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from gossipfl.learning.rule import FinishedMix, Model
from gossipfl.learning.tuning import Tuning
from gossipfl.weights.tensor_bytes import Array, Tensors

_MAX_RESETS = 20  # steps in a row that found the layers back in training mode


class BatchNormHold:
    """Decides when to hold the layers, and keeps them held. It lives in the trainer's thread."""

    def __init__(self, model: Model, tuning: Tuning, log: Any) -> None:
        self.holding = False
        self._model = model
        self._tuning = tuning
        self._log = log
        self._given_up = False
        self._peak_rate = 0.0
        self._resets = 0
        self._gaps: list[Array] = []

    def consider(self, mix: FinishedMix, rate: float) -> None:
        """Called with each pull, before it is applied."""
        tuning, self._peak_rate = self._tuning, max(self._peak_rate, rate)
        if mix.progress < tuning.hold_from:  # new data or more epochs may have set it back
            self.release()
            return
        lowered = rate < tuning.hold_below_rate * self._peak_rate
        if self.holding or self._given_up or not (mix.plan.data_differs and lowered and mix.progress < 1):
            return
        # We follow a peer, as one node that went on alone would spread its own statistics to all.
        if mix.peer_holds or self._statistics_differ(mix):
            self.holding = True
            self._log.info(
                "BatchNorm held",
                detail="The nodes' data differ, so training goes on with the fleet's statistics.",
            )

    def enforce(self) -> None:
        """Called after each step while holding, as the user's loop may have called `model.train()`."""
        self._resets = self._resets + 1 if self._model.hold_statistics() else 0
        if self._resets >= _MAX_RESETS:
            self.give_up()
            self._log.warning(
                "BatchNorm not held",
                detail="The loop calls model.train() at every step. Call it only after evaluating.",
            )

    def give_up(self) -> None:
        self._given_up = True
        self.release()

    def release(self) -> None:
        if self.holding:
            self._model.release_statistics()
        self.holding, self._gaps = False, []

    def _statistics_differ(self, mix: FinishedMix) -> bool:
        """Decided once, when enough pulls have been compared."""
        wanted = self._tuning.hold_comparisons
        if len(self._gaps) >= wanted or not mix.pull.buffers:
            return False
        self._gaps.append(mean_gaps(self._model.batch_norms, mix.our_buffers, mix.pull.buffers))
        if len(self._gaps) < wanted or not self._gaps[0].size:
            return False
        return bool(np.sqrt(np.mean(np.mean(self._gaps, axis=0) ** 2)) > self._tuning.hold_gap)


def mean_gaps(layers: Sequence[tuple[str, str, float]], ours: Tensors, theirs: Tensors) -> Array:
    """For each channel, the peer's mean less ours, in standard deviations."""
    with np.errstate(all="ignore"):  # the statistics of a model that diverges may be anything
        gaps = [
            (theirs[mean] - ours[mean]) / np.sqrt((ours[variance] + theirs[variance]) / 2 + epsilon)
            for mean, variance, epsilon in layers
        ]
    return np.concatenate([np.zeros(0, np.float32), *gaps])
