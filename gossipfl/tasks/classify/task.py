"""A built-in task: data from --data, with the classes, inputs and model that the fleet agrees on."""

from __future__ import annotations

import json
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Callable, Mapping, Sequence

import torch

from gossipfl.api.session import Session
from gossipfl.data.growth import TaskLayout, feature_names
from gossipfl.data.names import fold
from gossipfl.data.reading import Reading
from gossipfl.data.recipe import CLASSIFY, REGRESS, TIMM, Recipe, Scaling
from gossipfl.data.source import Source
from gossipfl.errors import GossipError, UsageError
from gossipfl.node.model.enrolment import PeerLayout
from gossipfl.options.definitions import TaskOptions
from gossipfl.protocol.messages import TaskInfo
from gossipfl.store.model_file import ModelFile
from gossipfl.tasks.classify import models, pretrained
from gossipfl.tasks.classify.agreement import Agreement
from gossipfl.tasks.classify.arrays import array_task
from gossipfl.tasks.classify.grow import grow
from gossipfl.tasks.classify.stored_hold_out import StoredHoldOut
from gossipfl.tasks.loop import Task, default_optimizer
from gossipfl.weights.layout import listing
from gossipfl.weights.tensor_bytes import Array

_ASK_AGAIN_SECONDS = 2.0  # whether a peer has come with a second class
_DATA_ERRORS = (UsageError, OSError, MemoryError)


class BuiltinTask:
    """Builds the Task for our data, and builds it again when the data or the fleet's layout has changed."""

    _session: Session  # these from `first` on
    _hold_out: StoredHoldOut
    _say: Callable[[str, str], None]

    def __init__(
        self,
        read: Callable[[], Source],
        reading: Reading,
        source: Source | None,
        options: TaskOptions,
        start: ModelFile | None,
        device: torch.device,
    ) -> None:
        """Refuses bad options before any node starts. `start` holds weights that the user supplied.

        `source` is what `read` has returned. A watching node has none yet, as it waits where that fails.
        """
        self._read, self._reading, self._source = read, reading, source
        self._options, self._start, self._device = options, start, device
        self._model_name = options.model.lower() if options.model and not start else None
        self._layout: TaskLayout | None = None
        self._task: Task | None = None
        self._moments: dict[tuple[str, str], tuple[float, float]] = {}  # each feature's mean and deviation
        self._described = ""
        self._refused: frozenset[str] = frozenset()  # recipes of peers that cannot be built here
        if self._model_name:
            self._model_name = models.full_model_name(self._model_name)
        self._downloaded, self._no_weights = (
            False,
            "This node names no --model, and so has no pretrained weights.",
        )
        if start and not start.recipe:
            raise UsageError(f"{options.model} is not from a built-in task. Load it in a task file instead.")
        if options.classes and reading.task != CLASSIFY:
            raise UsageError(f"--task {reading.task} has no classes. Drop --classes.")
        if options.classes and len(set(map(fold, options.classes))) < len(options.classes):
            raise UsageError("--classes names a class twice.")
        if source:
            agreement = self._agreement(source)
            agreement.decide([agreement.proposal])

    def first(self, session: Session, changed: threading.Event, say: Callable[[str, str], None]) -> Task:
        """Under --watch it waits until there is something to train on. The watcher sets `changed`."""
        self._session, self._say = session, say
        self._hold_out = StoredHoldOut(session, anew=session.options.fresh and not self._start)
        inherited = self._inherited()
        if inherited:
            self._reading.classes, self._reading.recipe = (
                inherited.classes,
                Recipe.from_json(inherited.recipe),
            )
        while True:
            changed.clear()
            try:
                source = self._source or self._read()
                layout = self._agree(source, inherited, changed)
                if layout:
                    task = self._build(source, layout, ())
                    break
            except _DATA_ERRORS as error:
                if not self._reading.watching:
                    raise
                session.log.warning("waiting for data", detail=f"{error} Waiting for the data to change.")
                changed.wait()
        if self._start:
            self._load_supplied(task, self._start)
        return task

    def again(self, peers: Sequence[PeerLayout]) -> Task:
        """Whatever fails, the node goes on with what it had."""
        assert self._source and self._layout and self._task
        log = self._session.log
        if self._reading.watching:
            try:
                self._build(self._read(), self._layout, ())
            except _DATA_ERRORS as error:
                log.warning(
                    "data not reloaded", detail=f"{error} The data that was read before stays in use."
                )
        try:
            if self._agreement(self._source).adapt(self._layout, peers) != self._layout:
                self._build(self._source, self._layout, peers)
        except _DATA_ERRORS as error:
            self._refused |= {peer.recipe for peer in peers}
            nodes = listing([peer.node for peer in peers], quoted=False)
            log.warning("model not adapted", detail=f"Cannot take the model of {nodes}. {error}")
        return self._task

    def _agreement(self, source: Source) -> Agreement:
        return Agreement(source, self._options, self._model_name)

    def _inherited(self) -> TaskInfo | None:
        """That of the stored run, or else of the supplied weights."""
        stored = None if self._session.options.fresh else self._session.stored
        if stored and stored.layout.recipe:
            model = ModelFile(dict(stored.snapshot.tensors), stored.layout.classes, stored.layout.recipe)
        elif self._start:
            model = self._start
        else:
            return None
        return TaskInfo(model.classes, "", model.recipe, _scaling_in(model.tensors))

    def _agree(
        self, source: Source, inherited: TaskInfo | None, changed: threading.Event
    ) -> TaskLayout | None:
        """None if the data changes while a second class is awaited."""
        session, agreement, waiting = self._session, self._agreement(source), False
        if not inherited:
            self._describe(source)
        while True:
            chosen = agreement.accept(
                inherited or session.agree_on_task(agreement.proposal, agreement.decide)
            )
            layout = TaskLayout(chosen.classes, Recipe.from_json(chosen.recipe))
            if len(classes := agreement.extend(layout).classes) > 1 or layout.recipe.task != CLASSIFY:
                if scaling := _parse_scaling(chosen.scaling, layout.recipe):
                    self._moments = dict(zip(_scaled_names(layout.recipe), zip(scaling.mean, scaling.std)))
                return layout
            problem = f"There is only one class, {listing(classes)}."
            if not self._reading.watching:
                raise UsageError(
                    f"{problem} Name all classes with --classes, "
                    "or start the devices together with --wait-for."
                )
            if not waiting:
                session.log.warning(
                    "waiting for data", detail=f"{problem} Waiting for another, here or on a peer."
                )
            waiting = True
            session.offer_task(agreement.proposal)
            if changed.wait(_ASK_AGAIN_SECONDS):
                return None

    def _build(self, source: Source, layout: TaskLayout, peers: Sequence[PeerLayout]) -> Task:
        """Nothing of the present task is replaced unless all succeeds."""
        session, options = self._session, self._options
        layout = self._agreement(source).adapt(layout, peers)
        sides = source.divide(self._hold_out.sides, layout.recipe)
        agreement = self._agreement(source)  # of the rows that are trained on
        layout = agreement.extend(layout)
        data = source.load(layout.recipe, layout.classes)
        scaling = self._scaling(layout.recipe)
        photos = layout.recipe.model.startswith(TIMM)
        heads = pretrained.head_names(layout.recipe.model) if photos else ()
        if self._task and layout == self._layout:
            model, optimizer = self._task.model, self._task.optimizer
        else:
            model = self._new_model(layout, scaling).to(self._device)
            optimizer = default_optimizer(
                model, options.lr, supplied=photos or bool(self._start), heads=heads
            )
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}

        def adapts_to(peer: PeerLayout) -> bool:
            return peer.recipe not in self._refused and agreement.adapt(layout, [peer]) != layout

        task = replace(
            array_task(model, optimizer, data, layout.classes, options, photos=photos),
            recipe=layout.recipe.to_json(),
            supplied=bool(self._start or self._downloaded) and not self._task,  # a later one is random
            grow=partial(grow, layout, shapes, heads=heads),
            adapts_to=adapts_to,
        )
        self._hold_out.store(sides)
        self._describe(source)
        for note in source.news(self._source):
            session.log.warning("data", detail=note)
        if layout != self._layout:
            size = sum(parameter.numel() for parameter in model.parameters())
            purpose = (
                f"the classes {listing(layout.classes)}" if layout.classes else f"--task {layout.recipe.task}"
            )
            self._say("Model", f"{layout.recipe.model}, {size:,} weights, for {purpose}")
        scaling_json = json.dumps(vars(scaling)) if scaling else ""
        session.offer_task(TaskInfo(layout.classes, "", task.recipe, scaling_json))
        self._source, self._layout, self._task = source, layout, task
        self._reading.classes, self._reading.recipe = layout.classes, layout.recipe
        return task

    def _new_model(self, layout: TaskLayout, scaling: Scaling | None) -> torch.nn.Module:
        """Pretrained weights are fetched for a first start, and by a node that may be told to start anew."""
        session, recipe = self._session, layout.recipe
        resumed = not session.stays and (self._task or (session.stored and not session.options.fresh))
        torch.manual_seed(self._options.seed)
        if recipe.model == self._model_name and recipe.model.startswith(TIMM) and not resumed:
            try:
                model, self._downloaded = pretrained.build(recipe, len(layout.classes), pretrained=True), True
                return model
            except pretrained.NoWeightsError as error:
                self._no_weights = str(error)
        return models.build_model(recipe, len(layout.classes), scaling)

    def await_weights(self) -> None:
        """After enrolling. A model that is meant to be pretrained never trains from random weights."""
        assert self._layout
        if self._layout.recipe.model.startswith(TIMM) and not self._session.await_supplied_weights(
            self._no_weights
        ):
            raise GossipError(
                f"{self._no_weights} No peer has them either. Start one device that has them, or that "
                "can reach the model hub, and give the others --wait-for or --watch."
            )

    def _describe(self, source: Source) -> None:
        if source.description != self._described:
            self._described = source.description
            self._say("Data", source.description)

    def _scaling(self, recipe: Recipe) -> Scaling | None:
        """For a model that is built anew. The weights that it then takes bring their own."""
        moments = [self._moments.get(name, (0.0, 1.0)) for name in _scaled_names(recipe)]
        return Scaling(*zip(*moments)) if moments else None

    def _load_supplied(self, task: Task, start: ModelFile) -> None:
        """Also before a stored run is resumed: the node then says whether that one began with them."""
        assert task.grow
        path = Path(self._options.model or "")
        try:
            models.load_weights(task.model, task.grow(start), path)
        except ValueError:
            if self._session.options.fresh or not self._session.stored:
                models.load_weights(task.model, start.tensors, path)  # --classes may rename the outputs


def _scaled_names(recipe: Recipe) -> list[tuple[str, str]]:
    return feature_names(recipe) + [("", "target")] * (recipe.task == REGRESS)


def _scaling_in(tensors: Mapping[str, Array]) -> str:
    if "0.mean" not in tensors or "0.std" not in tensors:
        return ""
    return json.dumps({"mean": tensors["0.mean"].tolist(), "std": tensors["0.std"].tolist()})


def _parse_scaling(text: str, recipe: Recipe) -> Scaling | None:
    if not text:
        return None
    try:
        mean, std = (tuple(map(float, json.loads(text)[key])) for key in ("mean", "std"))
        if len(mean) == len(std) in (recipe.features, len(_scaled_names(recipe))):
            return Scaling(mean, std)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    raise UsageError(
        "The fleet's feature scaling does not fit its columns. Install the same gossipfl on every node."
    )
