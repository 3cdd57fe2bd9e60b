"""Trains as a gossipfl node with default settings."""

import time

import gossipfl
from benchmarks.fashion import TRAINING_SAMPLES
from benchmarks.workers.channel import Channel
from benchmarks.workers.training import BATCH, Recorder, Trainer, TrainingJob


def main() -> None:
    channel = Channel()
    job = TrainingJob(**channel.job)
    trainer = Trainer(channel, job)
    slowness = job.slowness if channel.rank else 1
    with gossipfl.join(
        trainer.model,
        trainer.optimizer,
        samples=TRAINING_SAMPLES,
        data_id="fashion-mnist",
        epochs=job.epochs,
        project=channel.folder,
        wait_for=len(channel.addresses),
        log_level="warning",
    ) as node:
        channel.pause()
        recorder = Recorder(trainer.model)
        while not node.done:
            progress = node.progress
            recorder.note(progress)
            began = time.thread_time()
            trainer.step(progress)
            if slowness > 1:
                time.sleep((slowness - 1) * (time.thread_time() - began))
            node.step(BATCH)
        recorder.note(1)
        recorder.keep(1)
    recorder.keep(1)  # the model that the finish agreed on
    recorder.report(channel, job)


if __name__ == "__main__":
    main()
