"""This device's scores of a result, and of the versions that it has to match."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Sequence

import numpy as np
from msgspec.structs import replace

from gossipfl.node.mailbox import Mailbox
from gossipfl.node.model.ancestry import Ancestry
from gossipfl.node.model.archive import Archive
from gossipfl.node.model.enrolment import Enrolment, Evaluate, Evaluation
from gossipfl.node.model.files import ModelFiles, with_private
from gossipfl.node.model.live import LiveModel
from gossipfl.node.model.state import ModelState
from gossipfl.node.runtime import Runtime
from gossipfl.protocol import verdict
from gossipfl.protocol.records import MAX_METRICS, MAX_TEXT
from gossipfl.protocol.scores import Change, DeviceScore, Figures
from gossipfl.protocol.versions import Version
from gossipfl.store.model_file import classes_in
from gossipfl.weights.snapshot import Snapshot
from gossipfl.weights.tensor_bytes import Tensors

_NEW_CLASS_ALLOWANCE = 0.1  # of accuracy on the old classes
_WORST = 1e300  # stands for a figure that is not a number


@dataclass(frozen=True)
class _Parent:
    """A version to compare with."""

    sha256: str
    tensors: Tensors
    private: Tensors  # its own, if this device has held it
    classes: tuple[str, ...] | None  # those that it was trained on, unless that is all of them


class Evaluator:
    """Has the waiting trainer score models. That is one job, so no other finds a parent in the live model."""

    def __init__(
        self,
        runtime: Runtime,
        mailbox: Mailbox,
        enrolment: Enrolment,
        ancestry: Ancestry,
        model: ModelState,
        live: LiveModel,
        archive: Archive,
        files: ModelFiles,
    ) -> None:
        self._runtime, self._mailbox, self._enrolment, self._ancestry = runtime, mailbox, enrolment, ancestry
        self._model, self._live, self._archive, self._files = model, live, archive, files
        self._scored: tuple[object, ...] = ()  # the lineage and the model that `figures` are of
        self.figures = Figures()
        self.usable_parents: frozenset[str] = frozenset()

    @property
    def done(self) -> bool:
        return self._scored == self._subject()

    def last_current(self, device: str) -> str:
        """If the result was judged without this device: the version that it has yet to compare it with."""
        result, versions, current = self._ancestry.result, self._ancestry.versions, self._archive.current
        if (
            not (result and result.votes and self._enrolment.evaluate)
            or self.done
            or current == result.sha256
        ):
            return ""
        lineage = self._ancestry.lineage
        rolled_back = versions[0].round != lineage.round
        return (
            "" if rolled_back or device in versions[0].scores or not self._archive.get(current) else current
        )

    async def evaluate(self, node: str, max_drop: float | None, last_current: str = "") -> DeviceScore | None:
        """Returns None if the trainer has no means to score, or if the result has changed meanwhile."""
        subject, evaluate = self._subject(), self._enrolment.evaluate
        wanted = (last_current,) if last_current else self._ancestry.parents
        parents = [parent for sha256 in wanted if (parent := await self._parent(sha256))]
        if subject != self._subject():
            return None
        figures = Figures()
        changes: dict[str, Change] = {}
        if evaluate:
            job = partial(self._score, evaluate, self._model.result_snapshot(), parents)
            figures, changes = await asyncio.wrap_future(self._mailbox.submit(job))
        self._scored, self.figures = subject, figures
        self.usable_parents = frozenset(parent.sha256 for parent in parents)
        if not evaluate or subject != self._subject():
            return None
        return DeviceScore(node, figures, figures.samples or self._enrolment.samples, changes, max_drop)

    def _subject(self) -> tuple[object, ...]:
        result = self._ancestry.result
        return self._ancestry.lineage, result and result.models

    async def _parent(self, sha256: str) -> _Parent | None:
        version, data = self._archive.get(sha256), await self._archive.read(sha256)
        if not (version and data):
            self._runtime.log.warning(
                "parent missing",
                detail="This node cannot get the last version, to compare the new one with it.",
            )
            return None
        try:
            tensors = await self._runtime.offload(self._files.parse, data)
        except ValueError:  # of another model, so it could not become current either
            return None
        known = _known_classes(version, classes_in(data))
        private = await self._archive.private_tensors(sha256)
        return _Parent(
            sha256, tensors, private, None if set(known) >= set(self._enrolment.classes) else known
        )

    def _score(
        self, evaluate: Evaluate, result: Snapshot, parents: Sequence[_Parent]
    ) -> tuple[Figures, dict[str, Change]]:
        """In the trainer's thread."""

        def load(snapshot: Snapshot) -> None:
            self._live.load(snapshot, with_optimizer=False, diverged=False)
            self._live.load_private(snapshot)

        load(result)
        own = {
            classes: evaluate(classes)
            for classes in dict.fromkeys([*(each.classes for each in parents), None])
        }
        changes = {}
        try:
            for parent in parents if own[None].figures.metrics else ():
                load(Snapshot(parent.tensors, local=with_private(result.local, parent.private)))
                if change := _change(evaluate(parent.classes), own[parent.classes]):
                    changes[parent.sha256] = with_confusions(change, own[None].figures, parent.classes)
        finally:
            if parents:
                load(result)
        figures = own[None].figures
        metrics = {
            name[:MAX_TEXT]: float(value) for name, value in figures.metrics.items() if abs(value) < _WORST
        }
        counts = {name: (int(a), int(b), int(c)) for name, (a, b, c) in figures.classes.items()}
        metrics = dict(list(metrics.items())[:MAX_METRICS])
        return Figures(metrics, int(figures.samples), counts, figures.errors, figures.seen), changes


def _known_classes(version: Version, classes: tuple[str, ...]) -> tuple[str, ...]:
    """A class that no device had yet is as good as absent, even if the model has an output for it."""
    counts = version.figures().classes
    return tuple(name for name in classes if any(counts.get(name, ()))) if counts else classes


def with_confusions(change: Change, figures: Figures, known: tuple[str, ...] | None) -> Change:
    """A new class may take some samples from those like it, but not as many as a renamed folder would."""
    counts = [figures.classes[name] for name in known or () if name in figures.classes]
    samples = sum(true for true, _, _ in counts)
    if change.metric != "accuracy" or not samples:
        return change
    allowed = sum(correct for _, _, correct in counts) / samples + _NEW_CLASS_ALLOWANCE
    return change if allowed >= change.after else replace(change, after=allowed, discordant=None)


def _change(before: Evaluation, after: Evaluation) -> Change | None:
    """A figure that is not a number counts as the worst possible."""
    metric = verdict.deciding_metric(
        [name for name in after.figures.metrics if name in before.figures.metrics]
    )
    if metric is None:
        return None
    worst = _WORST if verdict.lower_is_better(metric) else -_WORST
    old, new = (float(each.figures.metrics[metric]) for each in (before, after))
    old, new = (value if abs(value) < _WORST else worst for value in (old, new))
    a, b = before.correct, after.correct
    discordant = None
    if metric == "accuracy" and a is not None and b is not None and len(a) == len(b):
        discordant = int(np.count_nonzero(np.not_equal(a, b)))
    return Change(metric[:MAX_TEXT], old, new, after.figures.samples, discordant)
