"""Holding BatchNorm layers at the fleet's statistics, late in a run on skewed data.

BatchNorm normalises each batch by its own statistics. Where nodes see different classes, each thus trains a
different function, and their mean fits none. So for the last part of the budget such nodes put the layers
in evaluation mode, and mixing then makes the running statistics the same everywhere.
"""

from __future__ import annotations

from typing import Any

from gossipfl.learning.rule import FinishedMix, Model
from gossipfl.learning.tuning import Tuning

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
        if self._model.batch_norms and (mix.peer_holds or mix.plan.skewed):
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
        self.holding = False
