"""Averages with hivemind's DecentralizedAverager."""

from __future__ import annotations

import hivemind
import torch

from benchmarks.workers.channel import Channel
from benchmarks.workers.hivemind_swarm import CODECS, join_swarm
from benchmarks.workers.rounds import RoundsJob, make_weights, serve_rounds


def main() -> None:
    channel = Channel()
    job = RoundsJob(**channel.job)
    # The averager is another process: in shared memory it works on the weights themselves, with no copy.
    tensors = {name: torch.from_numpy(array).share_memory_() for name, array in make_weights(job).items()}
    channel.pause()
    averager = hivemind.DecentralizedAverager(
        list(tensors.values()),
        join_swarm(channel),
        prefix="exchange",
        target_group_size=len(channel.addresses),  # a full group starts without waiting for more peers
        compression=CODECS[job.codec](),
        start=True,
    )

    def average() -> None:
        averager.step()

    serve_rounds(channel, {name: tensor.numpy() for name, tensor in tensors.items()}, average)


if __name__ == "__main__":
    main()
