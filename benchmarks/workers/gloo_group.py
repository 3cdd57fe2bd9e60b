"""Connects the workers through torch.distributed."""

from torch import distributed

from benchmarks.workers.channel import Channel

PORT = 29500


def join_group(channel: Channel) -> None:
    distributed.init_process_group(
        "gloo",
        init_method=f"tcp://{channel.addresses[0]}:{PORT}",
        rank=channel.rank,
        world_size=len(channel.addresses),
    )
