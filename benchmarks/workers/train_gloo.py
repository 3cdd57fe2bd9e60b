"""Trains with torch's DistributedDataParallel."""

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from benchmarks.workers.channel import Channel
from benchmarks.workers.gloo_group import join_group
from benchmarks.workers.training import Recorder, Trainer, TrainingJob


def any_node_is(late: bool) -> bool:
    """All must stop at the same step. Beside a model's gradients, this one number costs nothing."""
    votes = torch.tensor(int(late))
    distributed.all_reduce(votes)
    return bool(votes)


def main() -> None:
    channel = Channel()
    job = TrainingJob(**channel.job)
    trainer = Trainer(channel, job, sharded=True)
    trainer.peak_rate *= len(channel.addresses)  # the usual rule for a batch that many times larger
    join_group(channel)
    model = DistributedDataParallel(trainer.model, gradient_as_bucket_view=True)
    channel.pause()
    recorder = Recorder(trainer.model)
    step = 0
    while step < trainer.steps and not (job.cap_seconds and any_node_is(recorder.seconds > job.cap_seconds)):
        recorder.note(step / trainer.steps)
        trainer.backward(step / trainer.steps, model)
        trainer.optimizer.step()
        step += 1
    recorder.keep(step / trainer.steps)
    recorder.report(channel, job)


if __name__ == "__main__":
    main()
