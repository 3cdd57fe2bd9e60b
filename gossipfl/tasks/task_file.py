"""A task file: the user's own model and data, trained by our loop.

It is ordinary Python that defines `model` and `train_data`, and perhaps a few more names.
"""

from __future__ import annotations

import contextlib
import difflib
import inspect
import os
import sys
import threading
import traceback
import types
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from gossipfl.adapters.portable.arguments import class_names
from gossipfl.adapters.portable.user_scores import scorer_of
from gossipfl.api.join import data_name
from gossipfl.api.session import Session
from gossipfl.data.split import Share, Split
from gossipfl.errors import GossipError, UsageError
from gossipfl.node.model.enrolment import Evaluation, PeerLayout
from gossipfl.options.definitions import DEFAULT_BATCH, TaskOptions
from gossipfl.protocol.scores import Figures
from gossipfl.store.model_file import ModelFile
from gossipfl.tasks import task_data
from gossipfl.tasks.classify.models import load_weights
from gossipfl.tasks.devices import to_device
from gossipfl.tasks.loader_workers import own_message, start_worker, worker_lost
from gossipfl.tasks.loop import Task, default_optimizer
from gossipfl.tasks.scores import Batch, score
from gossipfl.tasks.skipping import Failure, GuardedDataset, NoSampleLoadsError, SkippingLoader

_MODULE_NAME = "gossipfl_task"
_LONE_SAMPLE = "A batch of one ends each pass, and BatchNorm refuses it. drop_last=True does the same."
_MAX_WORKERS = 4  # each is a process, and a Jetson has little memory


@contextlib.contextmanager
def report_errors_in(path: Path) -> Iterator[None]:
    """Reports an exception as one line that points into the task file."""
    try:
        yield
    except GossipError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == path.absolute()]
        line = lines[-1] if lines else error.lineno if isinstance(error, SyntaxError) else None
        place = f"{path}, line {line}" if line else path
        cure = "Give its DataLoader num_workers=0, or in Docker use --ipc=host. " * worker_lost(error)
        raise UsageError(
            f"{place}: {type(error).__name__}: {own_message(error)} {cure}"
            "(--log-level debug shows the traceback)"
        ) from error


class FileTask:
    """Runs a task file once. Its model and optimizer stay, and its data may be read again."""

    _session: Session  # these from `first` on
    _say: Callable[[str, str], None]

    def __init__(
        self,
        path: Path,
        options: TaskOptions,
        start: ModelFile | None,
        share: Share,
        device: torch.device,
        *,
        watch: bool = False,
    ) -> None:
        self._path, self._options, self._share, self._device = path, options, share, device
        self._task: Task | None = None
        self._fingerprint = ""
        torch.manual_seed(options.seed)
        names = self._names = execute(path)
        for name in ("model", "train_data"):
            if name not in names:
                raise UsageError(
                    f"{path} does not define `{name}`. A task file needs `model` and `train_data`."
                )
        self.private, self._unknown_share = _private_patterns(names.get("private")), _check_share(path, names)
        model = self._model = value_of(names["model"])
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"`model` in {path} must be a torch.nn.Module, not {type(model).__name__}.")
        if start:
            load_weights(
                model,
                start.tensors,
                Path(options.model or ""),
                frozen_base=is_text(names.get("share"), "trainable"),
            )
        model.to(device)
        self._supplied = bool(start or names.get("pretrained"))
        if "optimizer" in names:
            self._optimizer = value_of(names["optimizer"], model)
        else:
            self._optimizer = default_optimizer(model, options.lr, supplied=self._supplied)
        for group in self._optimizer.param_groups if options.lr else ():
            group["lr"] = options.lr
        self._loss = names.get("loss") or _default_loss
        if isinstance(self._loss, torch.nn.Module):
            self._loss.to(device)
        self._own_score = scorer_of(names["evaluate"], model) if "evaluate" in names else None
        self._skips = watch
        self._skipped: set[str] = set()  # the failures that have been logged
        self._random_state = torch.get_rng_state()
        self._watching = watch and options.data is not None and _is_maker(names["train_data"])
        self._only_reading = None if self._watching else self.read()  # its faults come before any node starts

    def first(self, session: Session, changed: threading.Event, say: Callable[[str, str], None]) -> Task:
        """Under --watch it waits until the data can be read. The watcher sets `changed`."""
        self._session, self._say = session, say
        if self._unknown_share:
            session.log.warning("share not used", detail=f"{self._unknown_share} Every tensor is shared.")
        if session.options.watch and not self._watching:
            session.log.warning(
                "nothing to watch",
                detail=f"That needs --data PATH, and a function `train_data(path)` in {self._path}. "
                "This node still takes part in the rounds that others open.",
            )
        if self._only_reading:
            return self._take(*self._only_reading)
        while True:
            changed.clear()
            try:
                return self._take(*self.read())
            except UsageError as error:
                session.log.warning("waiting for data", detail=f"{error} Waiting for the data to change.")
                changed.wait()

    def when_loadable(self, error: NoSampleLoadsError, changed: threading.Event) -> Task:
        """Waits for data to train on, after all that was in use has gone."""
        if not self._watching:
            raise error
        self._session.log.warning("training paused", detail=str(error))
        return self.first(self._session, changed, self._say)

    def again(self, peers: Sequence[PeerLayout]) -> Task:
        """Whatever fails, the node goes on with what it had."""
        assert self._task
        try:
            return self._take(*self.read()) if self._watching else self._task
        except UsageError as error:
            detail = f"{error} The data that was read before stays in use."
            self._session.log.warning("data not reloaded", detail=detail)
            return self._task

    def read(self) -> tuple[Task, str]:
        """The task, with the id that its first data has, and a fingerprint of its present data."""
        names, model, device, path = self._names, self._model, self._device, self._options.data
        batch_size = self._options.batch or DEFAULT_BATCH
        with report_errors_in(self._path):
            torch.set_rng_state(self._random_state)  # so that a random split of the same data is the same
            whole = as_dataset(value_of(names["train_data"], path), "train_data")
            ours = _shard(whole, self._share, skips=self._skips)
            train = _loader(ours, batch_size, device, shuffle=True)
            val = as_dataset(value_of(names["val_data"], path), "val_data") if "val_data" in names else []
            held_out = _loader(val, batch_size, device, shuffle=False)
            classes = class_names(names.get("classes", getattr(whole, "classes", None)))
            sample_ids = task_data.sample_ids(ours)
            fingerprint = task_data.fingerprint(ours, sample_ids, path)
            train_pass = self._passes(train, "train_data", training=True)
            val_pass = self._passes(held_out, "val_data", training=False)

        def batches() -> Iterator[Batch]:
            torch.seed()  # nodes start from one seed, and must not shuffle alike
            while True:
                for index, batch in enumerate(_on_device(each, device) for each in train_pass()):
                    if not (
                        index and len(batch[1]) == 1 and train.batch_size != 1 and _has_batch_norm(model)
                    ):
                        yield batch
                    elif _LONE_SAMPLE not in self._skipped:
                        self._skipped.add(_LONE_SAMPLE)
                        self._session.log.warning("batch skipped", detail=_LONE_SAMPLE)

        def evaluate(among: Sequence[str] | None) -> Evaluation:
            if self._own_score:
                return Evaluation(Figures(*self._own_score()))
            on_device = (_on_device(batch, device) for batch in val_pass())
            try:
                return score(model, on_device, self._loss).evaluation(classes)
            except NoSampleLoadsError as error:
                self._session.log.warning("not scored", detail=str(error))
                return Evaluation(Figures())

        part = (
            self._share.shard,
            self._share.split,
        )  # not the seed: ids must equal those of earlier releases
        task = Task(
            model,
            self._optimizer,
            self._loss,
            len(train.sampler) if len(train) else 0,
            batches,
            evaluate,
            classes,
            data_id=None if names.get("data_id") is None else data_name(f"{names['data_id']} {part}"),
            supplied=self._supplied,
            clipped="optimizer" not in names,
            share="trainable" if is_text(names.get("share"), "trainable") else "all",
            sample_ids=sample_ids,
        )
        return task, fingerprint

    def _passes(self, loader: Any, name: str, *, training: bool) -> Callable[[], Iterator[Any]]:
        """Makes passes over the loader. Under --watch, refuses training data of which nothing loads."""
        if not self._skips or type(loader).__iter__ is not DataLoader.__iter__:
            return lambda: iter(loader)
        skipping = SkippingLoader(loader, name, training=training)
        if training:
            next(skipping.batches(set(), lambda _: None), None)  # training will name the failures
        return lambda: skipping.batches(
            self._skipped, lambda detail: self._session.log.warning("sample skipped", detail=detail)
        )

    def _take(self, task: Task, fingerprint: str) -> Task:
        if self._task and task.classes != self._task.classes:
            raise UsageError(
                f"The classes of `train_data` in {self._path} have changed. Only built-in models grow."
            )
        if fingerprint != self._fingerprint:
            self._say("Task", f"{self._path}, {task.samples:,} samples")
        folder = self._session.folder
        data_id = task_data.data_id(task.data_id or folder.data_id, fingerprint, folder.path)
        self._task, self._fingerprint = replace(task, data_id=data_id), fingerprint
        return self._task


def execute(path: Path) -> dict[str, Any]:
    """As Python runs a script: its folder is importable, and loader workers can find its classes."""
    module = sys.modules[_MODULE_NAME] = types.ModuleType(_MODULE_NAME)
    module.__file__ = str(path.absolute())
    sys.path.insert(0, str(path.absolute().parent))
    exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    return vars(module)


def is_text(value: object, text: str) -> bool:
    return isinstance(value, str) and value == text


def _private_patterns(value: object) -> tuple[str, ...]:
    """A file may use the name for something else, such as a data set."""
    patterns = [value] if isinstance(value, str) else value if isinstance(value, (list, tuple, set)) else ()
    return tuple(patterns) if all(isinstance(each, str) for each in patterns) else ()


def _check_share(path: Path, names: dict[str, Any]) -> str:
    """Refuses a misspelling. Other text may be the file's own, such as a path, so it returns a warning."""
    share, choices = names.get("share"), ("all", "trainable")
    if not isinstance(share, str) or share in choices:
        return ""
    fault = f'`share` in {path} must be "all" or "trainable", not {share!r:.60}.'
    if difflib.get_close_matches(share.lower(), choices, cutoff=0.8):
        raise UsageError(fault)
    return fault


def _has_batch_norm(model: torch.nn.Module) -> bool:
    return any(isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) for layer in model.modules())


def _is_maker(defined: Any) -> bool:
    return inspect.isfunction(defined) or inspect.isclass(defined)


def value_of(defined: Any, *arguments: Any) -> Any:
    """The value itself, or what the function that makes it returns. A function may leave the argument out."""
    if not _is_maker(defined):
        return defined
    return defined(*arguments[: len(inspect.signature(defined).parameters)])


def as_dataset(data: Any, name: str) -> Any:
    if isinstance(data, tuple) and data and all(isinstance(x, (np.ndarray, torch.Tensor)) for x in data):
        if len({len(part) for part in data}) > 1:
            raise UsageError(f"The arrays in `{name}` differ in length: {[len(part) for part in data]}.")
        tensors = map(torch.as_tensor, data)
        return TensorDataset(*(t.float() if t.dtype == torch.float64 else t for t in tensors))
    inner = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(inner, IterableDataset) or not isinstance(inner, (Dataset, list)):
        raise UsageError(
            f"`{name}` must be a Dataset with a length, a DataLoader of one, or a pair of arrays (x, y), "
            f"not {type(inner).__name__}. For anything else, use gossipfl.join in your own loop."
        )
    return data


def _shard(data: Any, share: Share, *, skips: bool) -> Any:
    if share.shard is None:
        return data
    if isinstance(data, DataLoader):
        raise UsageError("--shard cannot divide a DataLoader. Let `train_data` be its Dataset.")
    targets = np.zeros(len(data), np.int64)
    if share.split != Split():
        given = getattr(data, "targets", None)
        if given is None:
            samples = map((GuardedDataset(data) if skips else data).__getitem__, range(len(data)))
            given = [0 if isinstance(sample, Failure) else int(sample[-1]) for sample in samples]
        targets = np.array(given)
    return Subset(data, share.take(targets).tolist())


def _loader(data: Any, batch: int, device: torch.device, *, shuffle: bool) -> Any:
    if isinstance(data, DataLoader):
        if not len(data) and hasattr(data.batch_sampler, "drop_last"):
            vars(data.batch_sampler)["drop_last"] = False  # the one short batch is all that there is
        if getattr(data.worker_init_fn, "func", None) is not start_worker:  # it may be read again
            data.worker_init_fn = partial(start_worker, data.worker_init_fn)
        return data
    if shuffle and batch > len(data) == 1:  # BatchNorm refuses a batch of one
        return DataLoader(data, batch_sampler=[[0, 0]])
    lone_last = shuffle and len(data) > batch > 1 and len(data) % batch == 1
    # Beside a GPU the cores are free to decode and transform. Arrays need neither.
    in_memory = isinstance(data.dataset if isinstance(data, Subset) else data, (TensorDataset, list))
    workers = 0 if in_memory or device.type != "cuda" else min(_MAX_WORKERS, (os.cpu_count() or 1) - 1)
    return DataLoader(
        data,
        batch,
        shuffle=shuffle and len(data) > 0,
        drop_last=lone_last,
        num_workers=workers,
        persistent_workers=shuffle and workers > 0,
        pin_memory=workers > 0,
        worker_init_fn=partial(start_worker, None),
    )


def _on_device(batch: Any, device: torch.device) -> Batch:
    if not isinstance(batch, (list, tuple)) or len(batch) < 2 or not isinstance(batch[-1], torch.Tensor):
        raise UsageError(
            "Each sample must be (input, target). For anything else, use gossipfl.join in your own loop."
        )
    *inputs, target = (_moved(part, device) for part in batch)
    return inputs, target


def _moved(part: Any, device: torch.device) -> Any:
    if isinstance(part, torch.Tensor):
        return to_device(part, device)
    return part.to(device) if hasattr(part, "to") else part


def _default_loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    if target.is_floating_point():
        return torch.nn.functional.mse_loss(output, target.to(output.dtype).reshape(output.shape))
    return torch.nn.functional.cross_entropy(output, target.long())
