"""`gossipfl run`: from options to a finished model. Cheap checks come first, and torch only after them."""

from __future__ import annotations

import contextlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from gossipfl.adapters.base import adapt
from gossipfl.errors import GossipError, UsageError
from gossipfl.net.interfaces import check_interfaces
from gossipfl.node.opening import Enrolment
from gossipfl.node.options import NodeOptions, TaskOptions
from gossipfl.node.session import Outcome, Session
from gossipfl.observe.logs import Log
from gossipfl.store.model_file import ModelFile, read_model
from gossipfl.tasks.data import Shard, Split, open_source

if TYPE_CHECKING:
    from gossipfl.tasks.loop import Loop


class Watcher:
    """Told what a run is doing. Subclasses show it."""

    def say(self, topic: str, text: str) -> None: ...

    def opened(self, session: Session) -> None: ...

    def training(self, session: Session, loop: Loop) -> None: ...

    def stepped(self) -> None: ...

    def finished(self, session: Session, outcome: Outcome) -> None: ...


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise GossipError("torch is not installed. On a Jetson, install NVIDIA's build for your JetPack.")
    try:
        importlib.import_module("torch")
    except (ImportError, OSError) as error:
        raise GossipError(f"torch is installed but cannot be imported: {error}") from None


def run(task_file: Path | None, node: NodeOptions, options: TaskOptions, log: Log, watcher: Watcher) -> None:
    check_interfaces(node.interface)
    shard, split = _share(options)
    start = _supplied_weights(options.model)
    if task_file:
        _check_task_file(task_file, options, start)
    elif options.data is None:
        raise UsageError("There is nothing to train on. Pass --data PATH, or a task file.")
    else:
        source = open_source(
            options.data,
            label=options.label,
            ignore=options.ignore,
            shard=shard,
            split=split,
            seed=options.seed,
        )

    require_torch()
    from gossipfl.tasks.builtin import BuiltinTask
    from gossipfl.tasks.devices import choose_device, describe_device
    from gossipfl.tasks.loop import Loop
    from gossipfl.tasks.task_file import blaming, load_task

    device = choose_device(options.device)
    with contextlib.ExitStack() as stack:
        if task_file:
            stack.enter_context(blaming(task_file))
            task = load_task(task_file, options, start, (shard, split), device)
        else:
            builtin = BuiltinTask(source, options, start)
        session = stack.enter_context(Session(node, log))
        watcher.say("Device", describe_device(device))
        watcher.opened(session)
        if task_file:
            watcher.say("Task", f"{task_file}, {task.samples:,} samples")
        else:
            task = builtin.prepare(session, device, watcher.say)

        adapter, loop = adapt(task.model, task.optimizer), Loop(task)
        session.enrol(
            Enrolment(
                adapter, task.samples, task.classes, task.recipe, task.data_id, options.epochs, task.supplied
            )
        )
        while True:
            watcher.training(session, loop)
            loop.train(session, watcher.stepped)
            if not session.await_others(may_resume=True):
                continue
            watcher.finished(session, session.conclude(loop.evaluate))
            if not node.stay or session.stay(loop.evaluate, may_resume=True):
                return


def _share(options: TaskOptions) -> tuple[Shard | None, Split]:
    split = Split.parse(options.split) if options.split else Split()
    if options.split and not options.shard:
        raise UsageError("--split says how --shard divides the data, so it needs --shard I/N too.")
    return Shard.parse(options.shard) if options.shard else None, split


def _supplied_weights(model: str | None) -> ModelFile | None:
    if not model or not any(mark in model for mark in "./"):
        return None
    path = Path(model).expanduser()
    return read_model(path / "model.safetensors" if path.is_dir() else path)


def _check_task_file(path: Path, options: TaskOptions, start: ModelFile | None) -> None:
    if not path.exists():
        raise UsageError(f"The task file {path} does not exist.")
    if path.suffix.lower() != ".py" or not path.is_file():
        raise UsageError(f"{path} is not a Python task file. To train on data, use --data {path}.")
    for name in ("label", "ignore", "imgsz", "classes", *(() if start else ("model",))):
        if getattr(options, name):
            raise UsageError(f"--{name} is for built-in tasks. With a task file, {path} decides.")
