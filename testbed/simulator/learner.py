"""A process's program. Its training draws the weights towards those that suit its data."""

from __future__ import annotations

import asyncio
import random
from typing import Any, Awaitable, Mapping

import numpy as np

from gossipfl.adapters.arrays import ArraysAdapter
from gossipfl.errors import GossipError
from gossipfl.node.exchange.conversation import Conversation
from gossipfl.node.model.enrolment import Enrolment
from gossipfl.node.model.resume import read_stored
from gossipfl.node.reports.outcome import Outcome
from gossipfl.protocol.records import Result, State
from gossipfl.weights.guards import MAX_WEIGHT
from testbed.simulator.invariants import MAX_HONEST_WEIGHT, Invariants
from testbed.simulator.process import Process
from testbed.simulator.schedule import BATCH, Device, Schedule

_VECTOR, _MATRIX = (512,), (64, 96)
_RATE = 0.05


def _normal(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Learner(ArraysAdapter):
    """It is its own adapter, and so sees what the node does to its model."""

    def __init__(self, process: Process, device: Device, schedule: Schedule, invariants: Invariants) -> None:
        shape = _MATRIX if schedule.matrix else _VECTOR
        self.model = {"w": _normal(device.first_weights, shape)}
        super().__init__(self.model)
        self.process, self.device = process, device
        self.started = process.runtime.started
        self.result: Result | None = None  # the last that it concluded with
        self.data_in_result: frozenset[str] = frozenset()
        self.spoilt = False
        self.away_seconds = 0.0
        self.mixed_by = np.zeros(shape)  # the sum of its pulls
        self._schedule, self._invariants = schedule, invariants
        self._target = _normal(100, shape) + _normal(101 + device.data, shape) / 2
        self._rng = random.Random(process.id)
        self._exchange: Any = None
        self._loaded_at, self._training_captured = 0, False
        invariants.learners.append(self)

    async def run(self) -> None:
        process, device, schedule = self.process, self.device, self._schedule
        await process.enrol(
            Enrolment(
                self,
                device.samples,
                data_id=str(device.data),
                epochs=schedule.epochs,
                resumable=schedule.may_resume,
            )
        )
        try:
            await process.train_to_the_end(self._train, self._concluded)
        except GossipError as error:  # the right end for a node with no samples that came after all had left
            self._invariants.require("no deadlock", not device.samples, f"{device.host}: {error}")

    def spoil(self, factor: float) -> None:
        if self.process.me.state is State.TRAINING:
            # A lone node can tell a leap within the limits only by a snapshot of its own training.
            if factor < MAX_WEIGHT and not self._training_captured:
                factor *= factor
            with np.errstate(all="ignore"):
                self.model["w"] *= np.float32(factor)
            self.spoilt = True

    def view(self) -> Any:
        self._training_captured = self.process.mailbox.samples > self._loaded_at
        return super().view()

    def apply(self, pull: Any) -> None:
        before = self.model["w"].astype(float)
        super().apply(pull)
        self._invariants.checked["pulls at low rank" if pull.left else "dense pulls"] += 1
        if not self.spoilt:
            change = self.model["w"] - before
            self.mixed_by += change
            self._invariants.pulled(*self._exchange, change)

    def learning_rate(self) -> float:
        return self._rate() if self.device.reports_rate else 0.0

    def load(self, tensors: Mapping[str, Any]) -> None:
        super().load(tensors)
        self._loaded_at, self._training_captured = self.process.mailbox.samples, False
        self.spoilt = self.spoilt and not np.abs(self.model["w"]).max() < MAX_HONEST_WEIGHT

    async def _train(self) -> None:
        process, weights = self.process, self.model["w"]
        while self.device.samples and not process.done:
            away, self.away_seconds = self.away_seconds, 0.0
            await asyncio.sleep(away + self.device.step_seconds * self._rng.uniform(0.9, 1.1))
            with np.errstate(all="ignore"):
                weights += np.float32(self._rate()) * (self._target - weights)
                process.mailbox.step(BATCH)
            self._invariants.stepped(self)

    def _rate(self) -> float:
        return _RATE * (1.1 - self.process.progress)

    def _concluded(self, outcome: Outcome) -> None:
        process, invariants = self.process, self._invariants
        self.result, stored = process.me.result, read_stored(process.folder, process.runtime.log)
        work = stored.provenance.whole().counters.values() if stored else ()
        self.data_in_result = frozenset(each.data_id for each in work)
        invariants.require(
            "no deadlock",
            not outcome.left_early or not self.device.samples,
            f"{process.node} gave up",
        )
        invariants.concluded(self, outcome)

    async def watch_mix(self, mix: Awaitable[Any], talk: Conversation) -> Any:
        self._invariants.mean_is_known &= talk.ours.mixes and talk.ours.weight == self.device.samples
        try:
            return await mix
        except BaseException:
            self._invariants.mean_is_known = False
            raise

    def expect_pull(self, talk: Conversation) -> None:
        """Jobs run in order, so the next pull to be applied is this exchange's."""
        exchange = (talk.offer.exchange, talk.ours, talk.theirs)
        self.process.mailbox.submit(lambda: setattr(self, "_exchange", exchange))
