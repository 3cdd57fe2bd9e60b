"""Polyak averaging, for a loop with no budget on skewed data.

Such nodes end a few steps apart, and usually at a high learning rate. Three steps that no peer opposes can
then cost the fleet's mean 15 points. So once none trains, each puts the average of its last weights in their
place. It does so just before a pull, as does its peer, so the closing exchanges keep those averages' mean.
"""

from __future__ import annotations

from gossipfl.learning.influence import data_differs
from gossipfl.learning.rule import Members, Model, Tail
from gossipfl.learning.tuning import Tuning
from gossipfl.protocol.records import Member, State


def plan(ours: Member, mixing: Members, *, skewed: bool) -> Tail:
    if ours.epochs or not ours.mixes or ours.relays:  # a relay's is from before the others' last steps
        return Tail.DROP
    if ours.state is State.TRAINING:
        return Tail.UPDATE if skewed and data_differs(ours, mixing) else Tail.DROP
    return Tail.KEEP if any(member.state is State.TRAINING for member in mixing) else Tail.LOAD


class TailAverage:
    """Knows how old the model's running average is. It is used in the trainer's thread only."""

    def __init__(self, model: Model, tuning: Tuning) -> None:
        self._model, self._tuning = model, tuning
        self._began_at: int | None = None  # both in steps
        self._updated_at = 0

    def update(self, steps: int) -> None:
        if self._began_at is None:
            self._began_at = self._updated_at = steps
            self._model.update_average(1.0)
        elif since := steps - self._updated_at:
            self._model.update_average(since / max(self._horizon(self._began_at), since))
            self._updated_at = steps

    def load(self, steps: int) -> None:
        """Not if the training has left it behind, as that would lose the steps since."""
        if self._began_at is not None:
            self._model.end_average(steps - self._updated_at < self._horizon(self._began_at))
            self._began_at = None

    def drop(self) -> None:
        if self._began_at is not None:
            self._model.end_average(False)
            self._began_at = None

    def _horizon(self, began_at: int) -> float:
        return self._tuning.tail_share * (self._updated_at - began_at)
