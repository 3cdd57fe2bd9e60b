"""A detection run. For as long as its data and classes stay, it is one call of Ultralytics' `train()`."""

from __future__ import annotations

import contextlib
import functools
import gc
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator

import torch

from gossipfl.api.session import Next, Session
from gossipfl.errors import GossipError, UsageError
from gossipfl.node.model.enrolment import Enrolment, PeerLayout
from gossipfl.node.reports.outcome import Outcome
from gossipfl.options.definitions import TaskOptions
from gossipfl.tasks.callbacks import RunCallbacks
from gossipfl.tasks.yolo import is_detector, settings
from gossipfl.tasks.yolo.best import write_best
from gossipfl.tasks.yolo.bridge.dataset import ImagesGone
from gossipfl.tasks.yolo.bridge.detectors import open_initial_model
from gossipfl.tasks.yolo.bridge.library import SCRATCH, checked_settings, send_warnings_to, ultralytics
from gossipfl.tasks.yolo.bridge.loop import DetectionLoop
from gossipfl.tasks.yolo.bridge.recipe import task_of
from gossipfl.tasks.yolo.bridge.trainer import Batches, FleetSegmentationTrainer, FleetTrainer
from gossipfl.tasks.yolo.classes import with_peer
from gossipfl.tasks.yolo.data.detection_set import RESOLVED_YAML, DetectionSet
from gossipfl.tasks.yolo.data.source import DetectionSource
from gossipfl.tasks.yolo.failures import explain_failure
from gossipfl.tasks.yolo.growth import grow
from gossipfl.weights.layout import listing


class _TrainerDone(Exception):
    """Leaves `train()` before its own end, which would save and score this node's weights alone."""

    def __init__(self, next_data: DetectionSet | None) -> None:
        self.next_data = next_data


class DetectionTask:
    """Trains a YOLO detector with the fleet, round after round, and keeps best.pt current."""

    _enrolment: Enrolment  # the last one

    def __init__(self, source: DetectionSource, options: TaskOptions, overrides: dict[str, Any]) -> None:
        """Refuses bad settings and a missing model before any node starts."""
        self._source, self._options, self._overrides = source, options, overrides
        self._name = options.model or settings.DEFAULT_MODELS[options.task or "detect"]
        self._checked = checked_settings(settings.with_defaults(overrides, options, classes=1))
        self._initial = open_initial_model(self._name)
        self._task = task_of(self._initial.architecture)
        if options.task not in (None, self._task):
            raise UsageError(
                f"--task {options.task} needs a model such as {settings.DEFAULT_MODELS[options.task or '']}."
            )
        if self._task == "segment":
            source.need_outlines()
        self._classes: tuple[str, ...] = ()  # of the last enrolment
        self._loop: DetectionLoop | None = None  # of the present trainer, once it has enrolled

    def run(self, session: Session, device: torch.device, callbacks: RunCallbacks) -> None:
        self._session, self._callbacks = session, callbacks
        self._resolved = session.folder.path / RESOLVED_YAML
        send_warnings_to(session.log)
        with self._source.watching(session.data_changed):
            data: DetectionSet | None = self._source.first(self._stored_classes(), self._resolved)
            while data:
                data = self._train_on(data, device)
                gc.collect()  # a trainer is full of cycles, and holds copies of the model

    def _stored_classes(self) -> tuple[str, ...]:
        stored = self._session.stored
        if stored is None or self._session.options.fresh or self._checked.single_cls:
            return ()
        return stored.layout.classes if is_detector(stored.layout.recipe) else ()

    def _train_on(self, data: DetectionSet, device: torch.device) -> DetectionSet | None:
        """Returns the set that replaces this one, or None when the node is to exit."""
        self._data = data
        self._callbacks.say("Data", data.description)
        with _writing(self._resolved):
            data.write(self._resolved)
        usual = settings.with_defaults(self._overrides, self._options, len(data.classes))
        self._settings = {**usual, "model": self._name}
        where = {"device": device, "project": str(SCRATCH), "name": "train", "exist_ok": True}
        given = {**self._settings, **where, "data": str(self._resolved)}
        try:
            self._trainer = (FleetSegmentationTrainer if self._task == "segment" else FleetTrainer)(
                given, self._initial, data, self._feed, may_vanish=self._source.watches
            )
            with contextlib.closing(self._trainer):
                self._trainer.train()
        except _TrainerDone as done:
            self._options = replace(self._options, batch=self._trainer.batch_size)  # it may have been halved
            self._loop = None
            return done.next_data
        except GossipError:
            raise
        except Exception as error:
            if failure := explain_failure(error, started=bool(self._session.samples_trained)):
                self._session.close(error)  # with the cause, as our own errors leave no crash dump
                raise failure from error
            raise
        raise GossipError(f"Ultralytics {ultralytics.__version__} ended the run before the fleet did.")

    def _feed(self, source: Batches) -> Batches:
        """Yields the batches to train on. Called again if Ultralytics halves the batch for lack of memory."""
        session = self._session
        loop = self._loop = self._loop or self._enrol()
        while True:
            self._callbacks.on_train_start(session, loop)
            try:
                yield from loop.train(source)
            except ImagesGone:
                session.log.warning("data", detail="Most of the training images can no longer be read.")
                with session.away():
                    raise _TrainerDone(self._source.when_usable(self._next_classes())) from None
            turn = session.finish(self._on_outcome)
            if turn is Next.EXIT:
                raise _TrainerDone(None)
            if turn is Next.ENROL:
                self._enrol_again()

    def _enrol(self) -> DetectionLoop:
        data, options = self._data, self._options
        adapter, classes, recipe = self._trainer.shared_model()
        if classes != self._classes:
            size = sum(parameter.numel() for parameter in self._trainer.model.parameters())
            self._callbacks.say(
                "Model", f"{self._name}, {size:,} weights, for the classes {listing(classes)}"
            )
        self._classes = classes
        loop = DetectionLoop(self._trainer, adapter, self._session, self._checked, options.epochs)
        shapes = {spec.name: spec.shape for spec in adapter.specs}

        def adapts_to(peer: PeerLayout) -> bool:
            return peer.recipe == recipe and with_peer(classes, peer) != classes

        self._enrolment = Enrolment(
            adapter,
            len(data.train),
            classes,
            recipe,
            data.data_id,
            options.epochs,
            supplied=self._initial.weights is not None,
            resumable=True,
            waits_for_links=True,
            sample_ids=data.sample_ids,
            evaluate=loop.evaluate_live_model,
            grow=functools.partial(grow, classes=classes, recipe=recipe, shapes=shapes),
            adapts_to=None if self._checked.single_cls else adapts_to,
        )
        self._session.enrol(self._enrolment)
        return loop

    def _enrol_again(self) -> None:
        """With this trainer if the data and classes are as they were, or else through a new one."""
        classes = self._next_classes()
        with self._session.away():
            data = self._source.again(classes) or self._data.for_classes(classes or self._data.classes)
        if not data.same_as(self._data):
            raise _TrainerDone(data)
        self._session.enrol(self._enrolment)

    def _next_classes(self) -> tuple[str, ...]:
        """Empty under single_cls, where the names play no part."""
        if self._checked.single_cls:
            return ()
        return functools.reduce(with_peer, self._session.peer_layouts, self._classes)

    def _on_outcome(self, outcome: Outcome) -> None:
        with _writing(self._session.folder.best):
            write_best(self._session.folder, self._settings)
        if self._loop and self._overrides.get("plots", True):
            with self._session.away():
                self._loop.draw_plots()
        self._callbacks.on_finish(self._session, outcome)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GossipError(f"Cannot write {path}: {error.strerror}. Mend that and run again.") from None
