"""`gossipfl run` for a data.yaml. The data is checked before torch and Ultralytics are imported."""

from __future__ import annotations

from pathlib import Path

from gossipfl.api.session import Session
from gossipfl.data.split import Share
from gossipfl.errors import UsageError
from gossipfl.observe.logs import Log
from gossipfl.options.definitions import NodeOptions, TaskOptions
from gossipfl.tasks.callbacks import RunCallbacks
from gossipfl.tasks.torch_import import require_torch
from gossipfl.tasks.yolo.settings import parse_overrides


def run_detection(
    file: Path, share: Share, node: NodeOptions, options: TaskOptions, log: Log, callbacks: RunCallbacks
) -> None:
    from gossipfl.tasks.yolo.data.source import DetectionSource

    if options.private or options.personalise:
        raise UsageError("--private and --personalise do not work with Ultralytics' models. Drop them.")
    passed, source = parse_overrides(options), DetectionSource(file, share, log, watch=node.watch)
    require_torch()
    from gossipfl.tasks.devices import choose_device, describe_device

    device = choose_device(options.device)  # first: importing Ultralytics unsets torchrun's LOCAL_RANK
    from gossipfl.tasks.yolo.task import DetectionTask

    task = DetectionTask(source, options, passed)
    with Session(node, log) as session:
        callbacks.say("Device", describe_device(device))
        callbacks.on_open(session)
        task.run(session, device, callbacks)
