"""Stands in for a trainer beside a gossipfl node, which exchanges at a pace of its own."""

from __future__ import annotations

from benchmarks.workers.channel import Channel
from benchmarks.workers.rounds import RoundsJob, make_weights, serve_rounds

STEP_SECONDS = 0.005
SAMPLES = 60_000


def main() -> None:
    channel = Channel()
    weights = make_weights(RoundsJob(**channel.job))
    channel.pause()

    import gossipfl  # only now, so that its libraries count as its memory

    with gossipfl.join(
        weights,
        samples=SAMPLES,
        project=channel.folder,
        wait_for=len(channel.addresses),
        log_level="debug",
        log_format="json",
    ) as node:

        def average() -> None:
            """Steps until the benchmark has seen the exchange in both logs."""
            while not channel.has_order(within=STEP_SECONDS):
                node.step(1)
            channel.order()
            node.step(1)  # applies the pull, if it has only just arrived

        serve_rounds(channel, weights, average)


if __name__ == "__main__":
    main()
