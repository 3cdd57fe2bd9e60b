"""One node of an accuracy trial, which sleeps until each step and each exchange has taken a board's time."""

from __future__ import annotations

import asyncio
import copy
import math
import time
from typing import Any
from unittest import mock

import torch

import gossipfl
from benchmarks.accuracy.trials import BOARD_IDLE_CORES, BOARD_SLOWDOWN, Learner, Trial
from benchmarks.workers.channel import Channel
from gossipfl.learning.pace import training_lost
from gossipfl.learning.tuning import Tuning
from gossipfl.node.exchange import dialling
from gossipfl.node.exchange.averaging import Averaging
from gossipfl.node.model.ancestry import Ancestry
from testbed.probes import counting


def main() -> None:
    channel = Channel()
    trial, stretch = Trial(**channel.job["trial"]), channel.job["stretch"]
    trainer, loop = (BOARD_SLOWDOWN * stretch * each for each in channel.job["costs"]["low_rank"].values())
    lost, look = training_lost(trainer, loop, BOARD_IDLE_CORES), Averaging._look

    async def slow_look(*arguments: Any) -> Any:
        found = await look(*arguments)
        await asyncio.sleep(loop)
        return found

    mock.patch.object(Averaging, "_look", slow_look).start()
    mock.patch.object(dialling, "training_lost", lambda *_: lost).start()
    torch.set_flush_denormal(True)
    learner, steps, charged = Learner(trial, channel.rank), 0, 0
    last = math.inf if trial.budget else trial.epochs * learner.samples // trial.batch
    with counting(Ancestry, "mixed") as mixes, gossipfl.join(
        learner.model,
        learner.optimizer,
        samples=learner.samples,
        epochs=trial.epochs if trial.budget else None,
        max_lead=Tuning.max_lead if trial.budget else None,
        project=channel.folder,
        wait_for=len(channel.addresses),
    ) as node:
        start = time.monotonic()
        while steps < last and not (trial.budget and node.done):
            began, exchanges = time.monotonic(), sum(mixes.values())
            samples = learner.step(node.progress if trial.budget else 0)
            seconds = stretch * trial.step_seconds * trial.slowness(channel.rank) + lost * (
                exchanges - charged
            )
            time.sleep(max(began + seconds - time.monotonic(), 0))
            node.step(samples)
            steps, charged = steps + 1, exchanges
        own, seconds = copy.deepcopy(learner.model.state_dict()), time.monotonic() - start
    final = learner.accuracy()
    learner.model.load_state_dict(own)
    channel.pause(
        {"final": final, "own": learner.accuracy(), "seconds": seconds, "steps": steps, "exchanges": charged}
    )


if __name__ == "__main__":
    main()
