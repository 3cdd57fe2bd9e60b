"""--tensorboard: the metrics as event files, written by TensorBoard's own package."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Mapping

from gossipfl.errors import UsageError

_STARTED = int(time.time())


def require_tensorboard() -> None:
    """It also takes the time that importing needs, which the event loop cannot spare."""
    try:
        import tensorboard.compat.proto.event_pb2
        import tensorboard.summary.writer.record_writer  # noqa: F401
    except ImportError:
        raise UsageError("--tensorboard needs its package: pip install tensorboard") from None


def append(folder: Path, process: str, step: int, metrics: Mapping[str, float]) -> None:
    """Raises OSError."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(wall_time=time.time(), step=step)
    for name, value in metrics.items():
        event.summary.value.add(tag=name, simple_value=value)
    folder.mkdir(exist_ok=True)
    with (folder / f"events.out.tfevents.{_STARTED}.{process}").open("ab") as file:
        writer = RecordWriter(file)
        if not file.tell():
            writer.write(Event(wall_time=event.wall_time, file_version="brain.Event:2").SerializeToString())
        writer.write(event.SerializeToString())
