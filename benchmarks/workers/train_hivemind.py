"""Trains with hivemind.Optimizer: local updates, averaged in the background."""

from __future__ import annotations

import hivemind

from benchmarks.workers.channel import Channel
from benchmarks.workers.hivemind_swarm import CODECS, join_swarm
from benchmarks.workers.training import BATCH, Recorder, Trainer, TrainingJob

# hivemind's defaults suit the internet and rounds that are minutes apart. These suit a LAN.
MATCHMAKING_SECONDS = 2.0
REQUEST_SECONDS = 1.0
TRACKER = {"min_refresh_period": 0.2, "default_refresh_period": 0.5, "max_refresh_period": 1.0}
AVERAGING_SECONDS = 20.0


def main() -> None:
    channel = Channel()
    job = TrainingJob(**channel.job)
    trainer = Trainer(channel, job, sharded=True)
    trainer.peak_rate *= len(channel.addresses)  # averaging divides each node's steps by that number
    optimizer = hivemind.Optimizer(
        dht=join_swarm(channel),
        run_id="speedup",
        optimizer=trainer.optimizer,
        batch_size_per_step=BATCH,
        target_batch_size=job.samples_per_round,
        use_local_updates=True,
        delay_state_averaging=True,
        state_averaging_compression=CODECS[job.codec](),
        matchmaking_time=MATCHMAKING_SECONDS,
        averaging_timeout=AVERAGING_SECONDS,
        next_chunk_timeout=AVERAGING_SECONDS,
        averager_opts={"target_group_size": len(channel.addresses), "request_timeout": REQUEST_SECONDS},
        tracker_opts=TRACKER,
        verbose=True,
    )
    averager = optimizer.state_averager
    channel.pause()
    recorder = Recorder(trainer.model)
    for step in range(trainer.steps):
        recorder.note(step / trainer.steps)
        trainer.backward(step / trainer.steps)
        # hivemind's own step waits for a round in progress, even a delayed one. It applies the round's
        # result as a difference, so going on without it is sound, and spares hivemind that wait.
        if averager.averaging_in_progress:
            trainer.optimizer.step()
        else:
            optimizer.step()
    recorder.keep(1)
    recorder.report(channel, job)


if __name__ == "__main__":
    main()
