"""A trial on gossipfl's own node, in virtual time, under the board profile."""

from __future__ import annotations

import asyncio
import math
import random
import tempfile
import weakref
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.accuracy.costs import Costs
from benchmarks.accuracy.trials import BOARD_IDLE_CORES, BOARD_SLOWDOWN, Learner, Score, Trial, accuracy_of
from gossipfl.adapters.factory import adapt
from gossipfl.learning.pace import training_lost
from gossipfl.learning.tuning import Tuning
from gossipfl.node.model.enrolment import Enrolment
from gossipfl.options.definitions import NodeOptions
from gossipfl.remote.queries import fetch_model
from testbed.virtual_loop import until
from testbed.virtual_node import VirtualNetwork, VirtualNode, run_virtually

_HEADER_BYTES = 512


class Board(VirtualNode):
    """Is charged for an exchange as it sends its first weights, which shows of which kind that is."""

    def __init__(
        self, network: VirtualNetwork, options: NodeOptions, folder: Path, seed: int, costs: Costs
    ) -> None:
        self._costs, self._loop_seconds, self._lost = costs, 0.0, 0.0
        self._charged: weakref.WeakSet[Any] = weakref.WeakSet()
        super().__init__(network, options, folder, seed, 0.0, job_seconds=0.001)

    async def transmit(self, channel: Any, data: bytes) -> None:
        kinds = ((b'"products"', self._costs.low_rank), (b'"changed"', self._costs.dense))
        cost = next((cost for mark, cost in kinds if mark in data[:_HEADER_BYTES]), None)
        if cost and channel not in self._charged:
            self._charged.add(channel)
            self.mailbox.cpu_seconds += BOARD_SLOWDOWN * cost.trainer
            self._loop_seconds += BOARD_SLOWDOWN * cost.loop
            await asyncio.sleep(BOARD_SLOWDOWN * cost.loop)
        await super().transmit(channel, data)

    def idle_cores(self) -> float:
        return BOARD_IDLE_CORES

    def cpu_seconds(self) -> float:
        return self._loop_seconds

    def newly_lost(self) -> float:
        """The training time that exchanges have taken since the last call."""
        before = self._lost
        self._lost = training_lost(self.mailbox.cpu_seconds, self._loop_seconds, BOARD_IDLE_CORES)
        return self._lost - before


def run_gossip(trial: Trial, tuning: Tuning | None, costs: Costs, *, waits: bool) -> Score:
    """With `waits`, training waits for exchanges as it does in `gossipfl run`. An own loop does not."""
    with tempfile.TemporaryDirectory() as folder:
        return run_virtually(_fleet(trial, tuning, Path(folder), costs, waits))


async def _fleet(trial: Trial, tuning: Tuning | None, folder: Path, costs: Costs, waits: bool) -> Score:
    network, clock = VirtualNetwork(bytes_per_second=trial.mbit * 1e6 / 8), asyncio.get_running_loop().time
    options = NodeOptions(wait_for=len(trial.speeds), no_mdns=True, log_level="error")
    rng, ranks = random.Random(trial.seed), range(len(trial.speeds))
    learners = [Learner(trial, rank) for rank in ranks]
    nodes = [Board(network, options, folder / str(rank), rng.getrandbits(32), costs) for rank in ranks]
    pulled: list[float] = []

    async def train(rank: int) -> tuple[float, int, int, float]:
        node, learner, steps = nodes[rank], learners[rank], 0
        await node.enrol(
            Enrolment(
                adapt(learner.model, learner.optimizer),
                learner.samples,
                data_id=str(rank),
                epochs=trial.epochs if trial.budget else None,
                tuning=tuning,
                waits_for_links=waits,
            )
        )
        began, last = clock(), math.inf if trial.budget else trial.epochs * learner.samples // trial.batch
        while not node.done and steps < last:
            step_seconds = trial.step_seconds * trial.slowness(rank) * rng.uniform(0.9, 1.1)
            await asyncio.sleep(node.newly_lost() + step_seconds)
            node.mailbox.step(learner.step(node.progress))
            await node.mailbox.until_pulled()
            steps += 1
        own, exchanges, seconds = learner.accuracy(), node.run.totals().exchanges, clock() - began
        await node.finish()
        await node.leave()
        return own, steps, exchanges, seconds

    async def pull_half_way() -> None:
        observer = Board(network, options, folder / "observer", 0, costs)
        await until(lambda: nodes[0].progress >= 0.5)
        model = await fetch_model(observer, [node.me for node in nodes])
        pulled.append(accuracy_of(trial, model.parse().tensors))
        await observer.close()

    pulling = [pull_half_way()] if trial.pulled else []
    trained = (await asyncio.gather(*map(train, ranks), *pulling))[: len(nodes)]
    own, steps, exchanges, seconds = zip(*trained)
    sent, pace = mean(node.bytes_sent for node in nodes), sum(steps) / max(sum(exchanges), 1)
    return Score(learners[0].accuracy(), min(own), max(seconds), sent, pace, *pulled)
