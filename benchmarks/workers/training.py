"""The training that every contender does, and the record of how its model improved."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from benchmarks import fashion
from benchmarks.models import make_model
from benchmarks.workers.channel import Channel

BATCH = 64
PEAK_RATE = 0.03
MOMENTUM = 0.9
# The shares of the budget at which weights are kept: close together where the target is reached.
MARKS = [percent / 100 for percent in (*range(10, 50, 10), *range(50, 100, 2))]


@dataclass(frozen=True)
class TrainingJob:
    model: str
    data: str
    epochs: int
    seed: int = 0
    rate_factor: float = 1
    cap_seconds: float | None = None
    slowness: float = 1  # of the second node
    codec: str = "none"  # hivemind's alone, like the next
    samples_per_round: int = 0


class Trainer:
    """One node's model, optimizer and batches. With `sharded`, the nodes divide each pass among them."""

    def __init__(self, channel: Channel, job: TrainingJob, *, sharded: bool = False) -> None:
        # The momentum of idle units decays into denormal numbers, which can halve a CPU's speed.
        torch.set_flush_denormal(True)
        self.model = make_model(job.model, job.seed)
        self.optimizer = torch.optim.SGD(self.model.parameters(), PEAK_RATE, MOMENTUM)
        self.peak_rate = PEAK_RATE * job.rate_factor
        samples, nodes = fashion.load(job.data, "train"), len(channel.addresses)
        self.steps = job.epochs * len(samples) // (BATCH * nodes)  # this node's even share of the budget
        if sharded:
            self._batches = fashion.batches(samples, BATCH, job.seed, channel.rank, nodes)
        else:
            self._batches = fashion.batches(samples, BATCH, job.seed * nodes + channel.rank)

    def backward(self, progress: float, model: nn.Module | None = None) -> None:
        """Sets the schedule's rate and computes the next batch's gradients, through `model` if given."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.peak_rate * (1 + math.cos(math.pi * progress)) / 2
        images, labels = next(self._batches)
        self.optimizer.zero_grad()
        nn.functional.cross_entropy((model or self.model)(images), labels).backward()

    def step(self, progress: float = 0) -> None:
        self.backward(progress)
        self.optimizer.step()


@dataclass(frozen=True)
class Point:
    progress: float
    seconds: float
    bytes_sent: int
    accuracy: float


class Recorder:
    """Keeps timed copies of the weights and scores them afterwards, so that scoring is never timed."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._kept: list[tuple[float, float, int, dict[str, torch.Tensor]]] = []
        self._bytes_before = _bytes_sent()
        self._start = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def note(self, progress: float) -> None:
        """Keeps the weights once for each mark passed, so that the nodes' records line up."""
        while len(self._kept) < len(MARKS) and progress >= MARKS[len(self._kept)]:
            self.keep(progress)

    def keep(self, progress: float) -> None:
        seconds, sent = self.seconds, _bytes_sent() - self._bytes_before
        weights = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
        self._kept.append((progress, seconds, sent, weights))

    def report(self, channel: Channel, job: TrainingJob) -> None:
        channel.pause("trained")
        test = fashion.load(job.data, "t10k")
        model = make_model(job.model)  # not the live one, which a background thread may still write to
        points = []
        for progress, seconds, sent, weights in self._kept:
            model.load_state_dict(weights)
            points.append(Point(progress, seconds, sent, fashion.accuracy(model, test)))
        channel.pause([vars(point) for point in points])


def _bytes_sent() -> int:
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())
