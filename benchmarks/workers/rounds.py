"""What every contender of the exchange benchmark does around its own way of averaging."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Callable, Dict

import numpy as np

from benchmarks.workers import yolov8s
from benchmarks.workers.channel import Channel

Weights = Dict[str, np.ndarray]

SAMPLED_ONE_IN = 499
WEIGHT_SPREAD = 0.05
NOISE_SPREAD = 0.01


@dataclass(frozen=True)
class RoundsJob:
    copies: int = 1  # of YOLOv8s, as one model
    codec: str = "none"  # hivemind's alone


def make_weights(job: RoundsJob) -> Weights:
    """The same on every host, like a model built from one seed."""
    random = np.random.default_rng(0)
    return {
        f"{name}_{copy}": WEIGHT_SPREAD * random.standard_normal(shape, np.float32)
        for copy in range(job.copies)
        for name, shape in yolov8s.shapes().items()
    }


def serve_rounds(channel: Channel, weights: Weights, average: Callable[[], float | None]) -> None:
    """Obeys "perturb", "average" and "sample" until the benchmark ends the process.

    `average` may return CPU seconds that it spent standing in for a trainer.
    """
    random = np.random.default_rng(1 + channel.rank)
    channel.reply("ready")
    while True:
        order = channel.order()
        if order == "perturb":
            start = time.thread_time()
            for tensor in weights.values():
                tensor += NOISE_SPREAD * random.standard_normal(tensor.shape, np.float32)
            channel.reply(time.thread_time() - start)
        elif order == "average":
            start = time.monotonic()
            stand_in_cpu = average() or 0.0
            channel.reply([time.monotonic() - start, stand_in_cpu])
        else:
            channel.reply(
                [
                    float(value)
                    for tensor in weights.values()
                    for value in tensor.flat[SAMPLED_ONE_IN // 2 :: SAMPLED_ONE_IN]
                ]
            )
