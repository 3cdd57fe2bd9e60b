"""The default learning rule: averaging, with the mechanisms of the modules beside this one."""

from __future__ import annotations

import math
from typing import Any

from gossipfl.learning import influence, tail_average, trend
from gossipfl.learning.batch_norm import BatchNormHold
from gossipfl.learning.rule import FinishedMix, Members, MixPlan, Model, Rule, Tail
from gossipfl.learning.tuning import Tuning
from gossipfl.protocol.records import Member


class DefaultRule(Rule):
    """Averaging that wins back shared-out steps, and holds nodes with different data or speeds together."""

    def __init__(self, model: Model, tuning: Tuning, log: Any) -> None:
        super().__init__(model, tuning)
        # The trainer's
        self._batch_norm = BatchNormHold(model, tuning, log)
        self._tail = tail_average.TailAverage(model, tuning)
        self._trend_added_at = -math.inf  # in steps

    def weight(self, ours: Member, mixing: Members) -> float:
        return influence.mixing_weight(ours, mixing, self._tuning)

    def plan(self, ours: Member, mixing: Members, gain: float) -> MixPlan:
        skew = self.skew(ours, mixing)
        most = (1 - skew) * self._tuning.max_trend  # under skew it would only magnify the nodes' differences
        carried = trend.part_carried(ours, mixing, most, gain)
        tail = tail_average.plan(ours, mixing, skewed=skew == 1)
        return MixPlan(carried, influence.data_differs(ours, mixing), skew == 1, tail)

    def moments_every(self, ours: Member, mixing: Members) -> float:
        return self._tuning.moments_every if influence.data_differs(ours, mixing) else math.inf

    @property
    def holding(self) -> bool:
        return self._batch_norm.holding

    def apply(self, mix: FinishedMix, steps: int) -> None:
        model, plan, rate = self._model, mix.plan, self._model.learning_rate()
        self._batch_norm.consider(mix, rate)
        if plan.tail is Tail.LOAD and not mix.mid_training:
            self._tail.load(steps)
        model.apply(mix.pull)
        if plan.tail is Tail.UPDATE and rate:  # without an optimizer, the changes may be sums or counts
            self._tail.update(steps)
        elif plan.tail is Tail.DROP:
            self._tail.drop()
        if mix.moments:
            model.apply_to_moments(mix.moments)
        # Beside other data only an optimizer's steps are carried on: other changes may be sums or counts.
        if not plan.trend or (plan.data_differs and not rate):
            self._end_trend()
        elif (since := steps - self._trend_added_at) >= self._tuning.trend_steps:
            model.extrapolate(trend.for_interval(plan.trend, since))
            self._trend_added_at = steps

    def stepped(self) -> None:
        if self._batch_norm.holding:
            self._batch_norm.enforce()

    def model_replaced(self, *, diverged: bool) -> None:
        self._end_trend()
        self._tail.drop()
        if diverged and self.holding:
            self._batch_norm.give_up()

    def training_ended(self) -> None:
        self._end_trend()
        self._batch_norm.release()

    def _end_trend(self) -> None:
        if self._trend_added_at > -math.inf:
            self._model.end_extrapolation()
            self._trend_added_at = -math.inf
