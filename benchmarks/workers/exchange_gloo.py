"""Averages by one gloo all-reduce."""

from __future__ import annotations

import numpy as np
import torch
from torch import distributed

from benchmarks.workers.channel import Channel
from benchmarks.workers.gloo_group import join_group
from benchmarks.workers.rounds import RoundsJob, make_weights, serve_rounds


def main() -> None:
    channel = Channel()
    tensors = make_weights(RoundsJob(**channel.job))
    # The tensors are views of one buffer, as in DDP's fastest mode: one call, and nothing to copy.
    buffer = np.concatenate([each.ravel() for each in tensors.values()])
    weights = dict(zip(tensors, np.split(buffer, np.cumsum([each.size for each in tensors.values()]))))
    flat = torch.from_numpy(buffer)
    channel.pause()
    join_group(channel)

    def average() -> None:
        distributed.all_reduce(flat)
        flat.mul_(1 / len(channel.addresses))

    serve_rounds(channel, weights, average)


if __name__ == "__main__":
    main()
