"""`gossipfl run`: from options to a finished model. Cheap checks come first, and torch only after them."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from pathlib import Path
from typing import Iterator, NoReturn

from gossipfl.api.session import Next, Session
from gossipfl.data.detect import open_source
from gossipfl.data.reading import Reading
from gossipfl.data.recipe import CLASSIFY
from gossipfl.data.source import Source
from gossipfl.data.split import Share
from gossipfl.data.watch import Watcher
from gossipfl.device.out_of_memory import is_out_of_memory
from gossipfl.errors import GossipError, UsageError
from gossipfl.net.interfaces import check_interfaces
from gossipfl.node.reports.outcome import Outcome
from gossipfl.observe.logs import Log
from gossipfl.options.definitions import NodeOptions, TaskOptions
from gossipfl.store.folder import model_file_at, read_whole_model
from gossipfl.store.model_file import ModelFile
from gossipfl.tasks.callbacks import RunCallbacks
from gossipfl.tasks.torch_import import require_torch
from gossipfl.tasks.yolo import holds_detector, is_detector
from gossipfl.tasks.yolo.data.finding import find_detection_set
from gossipfl.tasks.yolo.run import run_detection
from gossipfl.tasks.yolo.settings import parse_overrides


class _DetectionSetError(GossipError):
    """--data has turned out to be a detection set, while the node waited for its first data."""

    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} describes a detection data set.")
        self.file = file


@contextlib.contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Turns an out-of-memory error of any kind into advice."""
    try:
        yield
    except (RuntimeError, OSError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise GossipError(
            "Out of memory. Lower --batch, and the run resumes where it was; "
            "or start anew with a lower --imgsz or a smaller --model."
        ) from error


def run(
    task_file: Path | None, node: NodeOptions, options: TaskOptions, log: Log, callbacks: RunCallbacks
) -> None:
    check_interfaces(node.interface)
    share = Share.parse(options.shard, options.split, options.seed)
    data_yaml = _detection_set(options.data, options) if options.data and not task_file else None
    if not data_yaml:
        try:
            _run_in_our_loop(task_file, share, node, options, log, callbacks)
            return
        except _DetectionSetError as arrived:
            data_yaml = arrived.file
    run_detection(data_yaml, share, node, options, log, callbacks)


def _run_in_our_loop(
    task_file: Path | None,
    share: Share,
    node: NodeOptions,
    options: TaskOptions,
    log: Log,
    callbacks: RunCallbacks,
) -> None:
    # A folder that is still to be mounted or filled may become a detection set.
    undecided = options.data if node.watch and not task_file else None
    undecided = None if undecided and os.path.isfile(undecided) else undecided
    if wish := _detection_wish(options, by_weights=undecided is not None):
        need = f"{wish} is for detection, which needs --data to name a data.yaml or another detection set."
        if not undecided:
            raise UsageError(need)
        parse_overrides(options)
        with Session(node, log) as session:
            callbacks.on_open(session)
            _await_detection_set(undecided, need, log)
    start = _supplied_weights(options.model)
    if task_file:
        _check_task_file(task_file, options, start)
    elif options.data is None:
        raise UsageError("There is nothing to train on. Pass --data PATH, or a task file.")
    else:
        reading = Reading(watching=node.watch, pinned=options.classes or (), task=options.task or CLASSIFY)
        data = options.data

        def read() -> Source:
            if undecided and (file := _detection_set(undecided, options)):
                raise _DetectionSetError(file)
            return open_source(data, label=options.label, ignore=options.ignore, share=share, reading=reading)

        source = None if node.watch else read()

    require_torch()
    from gossipfl.tasks.classify.task import BuiltinTask
    from gossipfl.tasks.devices import choose_device, describe_device
    from gossipfl.tasks.loop import Loop
    from gossipfl.tasks.personalise import personalise
    from gossipfl.tasks.skipping import NoSampleLoadsError
    from gossipfl.tasks.task_file import FileTask, report_errors_in

    device = choose_device(options.device)
    with contextlib.ExitStack() as stack:
        if task_file:
            stack.enter_context(report_errors_in(task_file))
        stack.enter_context(explain_out_of_memory())
        tasks: FileTask | BuiltinTask
        if task_file:
            tasks = FileTask(task_file, options, start, share, device, watch=node.watch)
        else:
            tasks = BuiltinTask(read, reading, source, options, start, device)
        session = stack.enter_context(Session(node, log))
        callbacks.say("Device", describe_device(device))
        callbacks.on_open(session)
        if undecided and not node.fresh and session.stored and is_detector(session.stored.layout.recipe):
            need = "The stored model is a detector, which needs a data.yaml. --fresh starts another model."
            _await_detection_set(undecided, need, log)
        changed = threading.Event()

        def on_change() -> None:
            changed.set()
            session.data_changed()

        if node.watch and options.data:
            stack.enter_context(Watcher([options.data], on_change))
        private = (*(options.private or ()), *(tasks.private if isinstance(tasks, FileTask) else ()))
        loop = Loop(tasks.first(session, changed, callbacks.say), private)

        def on_outcome(outcome: Outcome) -> None:
            callbacks.on_finish(session, outcome)
            if options.personalise and not outcome.left_early:
                callbacks.say("Personal", personalise(session, loop, outcome))

        undecided = None
        session.enrol(loop.enrolment(options.epochs))
        if isinstance(tasks, BuiltinTask):
            tasks.await_weights()
        while True:
            callbacks.on_train_start(session, loop)
            try:
                loop.train(session, callbacks.on_step)
            except NoSampleLoadsError as error:
                assert isinstance(tasks, FileTask)
                with session.away():
                    loop.take(tasks.when_loadable(error, changed))
                session.enrol(loop.enrolment(options.epochs))
                continue
            turn = session.finish(on_outcome)
            if turn is Next.EXIT:
                return
            if turn is Next.ENROL:
                peers, resting = session.peer_layouts, session.resting
                try:
                    with session.away():
                        loop.take(tasks.again(peers))
                    session.enrol(loop.enrolment(options.epochs))
                except KeyboardInterrupt:
                    if not resting:
                        raise
                    return


def _detection_set(data: Path, options: TaskOptions) -> Path | None:
    wished = _detection_wish(options, by_weights=False) is not None
    return find_detection_set(data, boxes=wished if wished or options.task else None)


def _detection_wish(options: TaskOptions, *, by_weights: bool) -> str | None:
    """The option that asks for a detector. With `by_weights`, a model file that holds one counts too."""
    if options.yolo:
        return "--yolo"
    if options.task in ("detect", "segment"):
        return f"--task {options.task}"
    model = options.model or ""
    named = re.fullmatch(r"yolo[\w-]*\.(pt|yaml)", model)
    if named or (by_weights and _is_path(model) and holds_detector(Path(model).expanduser())):
        return f"--model {model}"
    return None


def _await_detection_set(folder: Path, need: str, log: Log) -> NoReturn:
    changed = threading.Event()
    with Watcher([folder], changed.set):
        while not (file := find_detection_set(folder, boxes=True)):
            log.warning("waiting for data", detail=f"{need} Waiting for a detection set in {folder}.")
            changed.wait()
            changed.clear()
    raise _DetectionSetError(file)


def _is_path(model: str) -> bool:
    """timm's names have dots and a slash too."""
    named = re.fullmatch(r"timm/\w+(\.[\w-]+)?|\w+\.[\w-]*(\d|_|dino|mae|openai|untrained)[\w-]*", model)
    return any(mark in model for mark in "./") and (os.path.exists(model) or not named)


def _supplied_weights(model: str | None) -> ModelFile | None:
    """The model file that --model names, if it is a path rather than a built-in model's name."""
    if not model or not _is_path(model):
        return None
    return read_whole_model(model_file_at(Path(model).expanduser()))


def _check_task_file(path: Path, options: TaskOptions, start: ModelFile | None) -> None:
    if not path.exists():
        raise UsageError(f"The task file {path} does not exist.")
    if path.suffix.lower() != ".py" or not path.is_file():
        raise UsageError(f"{path} is not a Python task file. To train on data, use --data {path}.")
    for name in ("label", "ignore", "imgsz", "task", "window", "classes", *(() if start else ("model",))):
        if getattr(options, name):
            raise UsageError(f"--{name} is for built-in tasks. With a task file, {path} decides.")
