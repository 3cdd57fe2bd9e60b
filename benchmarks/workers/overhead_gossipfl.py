"""Runs one training loop in spells, alone or as a gossipfl node, as the benchmark orders."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass
from typing import Callable

import gossipfl
from benchmarks.fashion import TRAINING_SAMPLES
from benchmarks.workers.channel import Channel
from benchmarks.workers.training import BATCH, Trainer, TrainingJob


@dataclass(frozen=True)
class Spell:
    samples_per_second: float
    longest_step_seconds: float
    cpu_share: float  # of this process's CPU time, the part that was not the training itself


def train_until_told(channel: Channel, trainer: Trainer, node_step: Callable[[int], object]) -> Spell:
    samples, longest, training_cpu = 0, 0.0, 0.0
    start, cpu_start = time.monotonic(), time.process_time()
    while not channel.has_order():
        before = time.thread_time()
        trainer.step()
        training_cpu += time.thread_time() - before
        before = time.monotonic()
        node_step(BATCH)
        longest = max(longest, time.monotonic() - before)
        samples += BATCH
    channel.order()
    cpu = time.process_time() - cpu_start
    return Spell(samples / (time.monotonic() - start), longest, 1 - training_cpu / cpu)


def serve_spell(channel: Channel, trainer: Trainer, node_step: Callable[[int], object]) -> None:
    channel.reply("warming up")
    train_until_told(channel, trainer, node_step)
    channel.reply(vars(train_until_told(channel, trainer, node_step)))


def main() -> None:
    channel = Channel()
    trainer = Trainer(channel, TrainingJob(**channel.job))
    for fleet in itertools.count():
        channel.reply("ready")
        if channel.order() == "alone":
            serve_spell(channel, trainer, lambda samples: None)
            continue
        with gossipfl.join(
            trainer.model,
            trainer.optimizer,
            samples=TRAINING_SAMPLES,
            name=f"spell-{fleet}",
            project=channel.folder,
            wait_for=len(channel.addresses),
            log_level="warning",
        ) as node:
            serve_spell(channel, trainer, node.step)


if __name__ == "__main__":
    main()
