"""Plain gossip averaging: the baseline against which each mechanism of the default rule is measured."""

from __future__ import annotations

from gossipfl.learning.rule import FinishedMix, Members, Rule
from gossipfl.protocol.records import Member


class PlainAveraging(Rule):
    """Pairs move to their mean, weighted by sample count, at the default's pace. Nothing is added."""

    def weight(self, ours: Member, mixing: Members) -> float:
        return float(ours.samples)

    def apply(self, mix: FinishedMix, steps: int) -> None:
        self._model.apply(mix.pull)
