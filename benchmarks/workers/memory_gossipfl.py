"""Trains alone for a few steps, then as a gossipfl node, gently enough that many fit on one machine."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from benchmarks.fashion import SIDE, TRAINING_SAMPLES
from benchmarks.models import make_model
from benchmarks.workers.channel import Channel
from benchmarks.workers.training import BATCH, MOMENTUM, PEAK_RATE

# Enough for the gradients, the optimizer's state and the allocator's pools to reach their full size.
STEPS_ALONE = 10


@dataclass(frozen=True)
class MemoryJob:
    model: str
    rest_seconds: float


def main() -> None:
    channel = Channel()
    job = MemoryJob(**channel.job)
    model = make_model(job.model)
    optimizer = torch.optim.SGD(model.parameters(), PEAK_RATE, MOMENTUM)
    torch.manual_seed(channel.rank)

    def train_step() -> None:
        # Random images: loading a data set would set a peak that hides part of the node's.
        images, labels = torch.randn(BATCH, 1, SIDE, SIDE), torch.randint(10, (BATCH,))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    for _ in range(STEPS_ALONE):
        train_step()
    channel.pause(sum(parameter.numel() * parameter.element_size() for parameter in model.parameters()))

    import gossipfl  # only now, so that its libraries count as its memory

    with gossipfl.join(
        model,
        optimizer,
        samples=TRAINING_SAMPLES,
        project=channel.folder,
        wait_for=len(channel.addresses),
        log_level="debug",
        log_format="json",
    ) as node:
        while not channel.has_order(within=job.rest_seconds):
            train_step()
            node.step(BATCH)
    channel.order()
    channel.pause("finished")


if __name__ == "__main__":
    main()
