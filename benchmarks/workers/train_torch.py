"""Trains its share of the budget, and talks to nobody."""

from benchmarks.workers.channel import Channel
from benchmarks.workers.training import Recorder, Trainer, TrainingJob


def main() -> None:
    channel = Channel()
    job = TrainingJob(**channel.job)
    trainer = Trainer(channel, job)
    channel.pause()
    recorder = Recorder(trainer.model)
    for step in range(trainer.steps):
        recorder.note(step / trainer.steps)
        trainer.step(step / trainer.steps)
    recorder.keep(1)
    recorder.report(channel, job)


if __name__ == "__main__":
    main()
