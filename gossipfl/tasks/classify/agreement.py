"""The classes and recipe that this device takes, given its data, its flags and those of the fleet."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Sequence

import msgspec

from gossipfl.data.growth import TaskLayout, extended, merged, missing
from gossipfl.data.names import fold, union_classes
from gossipfl.data.recipe import TIMM, Recipe
from gossipfl.data.source import Source
from gossipfl.data.summary import Summary, agree
from gossipfl.errors import UsageError
from gossipfl.node.model.enrolment import PeerLayout
from gossipfl.options.definitions import TaskOptions
from gossipfl.protocol.messages import TaskInfo
from gossipfl.protocol.records import check_classes
from gossipfl.tasks.classify import pretrained
from gossipfl.weights.layout import listing


class Agreement:
    """For one reading of the data. It never changes, so the event loop may use it too."""

    def __init__(self, source: Source, options: TaskOptions, model_name: str | None) -> None:
        self._source, self._options, self._model_name = source, options, model_name
        if options.classes and (unknown := missing(source.classes, options.classes)):
            raise UsageError(f"{source.path} has classes that --classes lacks: {listing(unknown)}.")
        insists = bool(options.classes or options.model or options.imgsz or options.window)
        self.proposal = TaskInfo(options.classes or source.classes, source.summary(), insists=insists)
        self._summary = msgspec.json.decode(self.proposal.summary, type=Summary)

    def decide(self, task_infos: Sequence[TaskInfo]) -> TaskInfo:
        """Merges the proposals of nodes that start together into one set of classes and one recipe."""
        summaries = [task_info.summary for task_info in task_infos]
        name, options = self._model_name, self._options
        own = (
            pretrained.preprocessing(name)
            if name and name.startswith(TIMM) and self._summary.kind == "images"
            else {}
        )
        imgsz = own.pop("imgsz", None)
        recipe, scaling = agree(
            summaries, model=name, imgsz=options.imgsz or imgsz, window=options.window or 1
        )
        recipe = replace(recipe, **own)
        proposed = union_classes(task_info.classes for task_info in task_infos)
        spellings = {fold(name): name for name in reversed(proposed)}
        classes = self._options.classes or union_classes([list(spellings.values())])
        scaling_json = msgspec.json.encode(scaling).decode() if scaling else ""
        return TaskInfo(classes, "", recipe.to_json(), scaling_json)

    def accept(self, fleet: TaskInfo) -> TaskInfo:
        """Adopts the fleet's choices, except those that our flags override, so that the layouts differ."""
        chosen = fleet if self._allows(Recipe.from_json(fleet.recipe)) else self.decide([self.proposal])
        return TaskInfo(self._options.classes or fleet.classes, "", chosen.recipe, chosen.scaling)

    def extend(self, layout: TaskLayout) -> TaskLayout:
        """With the classes and categories that our data needs."""
        grown = extended(layout, self._source.classes, self._summary)
        check_classes(grown.classes, f"With those in {self._source.path}, the model")
        return grown

    def adapt(self, ours: TaskLayout, peers: Iterable[PeerLayout]) -> TaskLayout:
        """The layout to enrol with, after meeting these peers. It is `ours` if none gives a reason."""
        for peer in sorted(peers, key=lambda peer: (not peer.prevails, peer.classes, peer.recipe)):
            adapted = self._adapted(ours, peer)
            if peer.prevails and adapted != ours:
                return adapted  # the others must follow that peer too
            ours = adapted
        return ours

    def _adapted(self, ours: TaskLayout, peer: PeerLayout) -> TaskLayout:
        pinned, distinct = self._options.classes, len(set(map(fold, peer.classes)))
        if (
            distinct != len(peer.classes)
            or min(distinct, 2) != 2 * bool(ours.classes)
            or (pinned and missing(peer.classes, pinned))
        ):
            return ours
        try:
            theirs = TaskLayout(peer.classes, Recipe.from_json(peer.recipe))
            self._source.check_fits(theirs.recipe)
            layout = self.extend(theirs) if peer.prevails else merged(ours, theirs)
        except UsageError:
            return ours
        if layout is None or not self._allows(layout.recipe):
            return ours
        return TaskLayout(pinned or layout.classes, layout.recipe)

    def _allows(self, recipe: Recipe) -> bool:
        wishes = (self._model_name, self._options.imgsz, self._options.window)
        return all(
            wish in (None, has) for wish, has in zip(wishes, (recipe.model, recipe.imgsz, recipe.window))
        )
