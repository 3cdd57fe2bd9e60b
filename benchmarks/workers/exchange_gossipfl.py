"""Stands in for a trainer beside a gossipfl node, which exchanges at a pace of its own."""

from __future__ import annotations

import time

import torch

from benchmarks.workers.channel import Channel
from benchmarks.workers.rounds import RoundsJob, make_weights, serve_rounds

STEP_SECONDS = 0.02
SAMPLES = 60_000


def main() -> None:
    channel = Channel()
    weights = make_weights(RoundsJob(**channel.job))
    model = torch.nn.Module()  # on the arrays' memory
    for name, tensor in zip(weights, map(torch.from_numpy, weights.values())):
        if "running" in name:
            model.register_buffer(name, tensor)
        else:
            model.register_parameter(name, torch.nn.Parameter(tensor))
    channel.pause()

    import gossipfl  # only now, so that its libraries count as its memory

    with gossipfl.join(
        model,
        samples=SAMPLES,
        project=channel.folder,
        wait_for=len(channel.addresses),
        log_level="debug",
        log_format="json",
    ) as node:

        def average() -> float:
            """Steps until the benchmark has seen the exchange in both logs."""
            waiting, ordered = 0.0, False
            while not ordered:
                began = time.thread_time()
                ordered = channel.has_order(within=STEP_SECONDS)
                waiting += time.thread_time() - began
                node.step(1)  # the last one applies the pull, if it has only just arrived
            channel.order()
            return waiting

        serve_rounds(channel, weights, average)


if __name__ == "__main__":
    main()
