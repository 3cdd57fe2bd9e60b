"""What every reader offers: a cheap look at the data first, and arrays once the fleet has a recipe."""

from __future__ import annotations

import hashlib
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterable, Sequence

import numpy as np

from gossipfl.data.holdout import TRAINED, HoldOut, among, complete, inherited, mixed, numbered
from gossipfl.data.names import counted, fold, name_hash, quoted, some_quoted, union_classes
from gossipfl.data.notes import Notes
from gossipfl.data.recipe import Recipe
from gossipfl.data.split import Share
from gossipfl.errors import UsageError
from gossipfl.protocol.records import check_classes
from gossipfl.weights.tensor_bytes import Array

_COPIED, _MANY_ROWS = 0.95, 20  # with this share of copies among this many rows, nothing is held out
_CHANCE_FACTOR, _CHANCE_ROWS = 2, 3  # by how much chance may exceed the expected number of equal rows
KIND_IN_WORDS = {"images": "images", "table": "a table"}


@dataclass(frozen=True)
class Data:
    """x is uint8 NCHW for images, and unscaled float32 NxF or `Windows` for tables. It may be read-only."""

    train_x: Array
    train_y: Array
    val_x: Array
    val_y: Array
    data_id: str
    sample_ids: Array  # a uint64 hash of each training sample with its class
    seen: bool = False  # the validation samples are training samples too


class Source(ABC):
    """A list of labelled samples, of which `_train` and `_val` index the ones that this node uses."""

    kind: str
    description: str
    _samples: str  # in words
    _train: Array
    _val: Array
    _held: Array  # a mask over the validation side, of which `_val` may leave copies out
    _origins: Array | None = None  # see `complete`
    _seen = False

    def __init__(self, path: Path, labels: Sequence[str], share: Share, notes: Notes) -> None:
        self.path = path
        self._share, self.warnings = share, notes
        self._given: tuple[Array, str] | None = None  # the user's own validation set, and its name
        self._reported = Notes()
        self._overlap = Notes()  # of the latest division, as only the one that is loaded counts
        self._label_names = union_classes([labels])  # only the empty one, for a task with no classes
        self.classes = tuple(filter(None, self._label_names))
        check_classes(self.classes, str(path))
        position = {name: i for i, name in enumerate(self._label_names)}
        self._labels: Array = np.array([position[name] for name in labels], np.int64)

    @property
    def notes(self) -> list[str]:
        """Warnings so far, one line per kind of problem. Loading can add more."""
        return self.warnings.lines()

    def news(self, earlier: Source | None) -> list[str]:
        """The warnings that have not been asked for yet, of this source or of an earlier reading."""
        news = self.warnings.since((earlier or self)._reported).since(self._reported)
        self._reported.merge(self.warnings)
        return news.lines()

    @abstractmethod
    def summary(self) -> str:
        """JSON for `agree`."""

    def check_fits(self, recipe: Recipe) -> None:
        if recipe.kind != self.kind:
            raise UsageError(
                f"The model takes {KIND_IN_WORDS[recipe.kind]}, "
                f"and {self.path} holds {KIND_IN_WORDS[self.kind]}. "
                "Use the same kind of data on every node, or another --name."
            )

    def divide(self, earlier: HoldOut | None, recipe: Recipe | None = None) -> HoldOut:
        """Sets the held-out samples aside, and takes this node's shard of the rest.

        `earlier` is None for a run that release 0.1.0 began, which stored no sides.
        """
        if recipe:
            self.check_fits(recipe)
        self._keys = self._hashes(recipe)
        if self._given:
            held, how = self._given[0], f"from {self._given[1]}"
        elif earlier is None:
            held, how = self._released_hold_out(), "as before"
        else:
            sides = earlier.sides(self._keys)
            proposed, how = self._propose(sides)
            held = complete(self._keys, self._labels, sides, proposed, self._origins)
        self._hold_out(held, self._keys[~held])
        self._take_share(held, how)
        self._check_held_out(held)
        return (earlier or HoldOut()).updated(self._keys, held)

    def select_for_scoring(self, earlier: HoldOut | None, recipe: Recipe) -> str:
        """Holds out what a model should be scored on, given its run's hold-out, and says what that is."""
        self._keys, stored = self._hashes(recipe), earlier or HoldOut()
        held = inherited(stored.sides(self._keys), self._origins) != TRAINED
        if self._given:
            held, used = self._given[0], f"the validation set, {self._given[1]}"
        elif not held.any():
            held, used = ~held, "all, and the run has trained on them, which flatters the scores"
        elif not held.all():
            used = f"all but the {np.count_nonzero(~held):,} that the run has trained on"
        elif earlier:
            used = "all, none of which the run has trained on here"
        else:
            used = "all; any that the model was trained on flatter the scores"
        trained, beside = stored.keys[~stored.held], self._keys[~held]
        self._hold_out(held, np.concatenate([trained, beside[~among(beside, trained)]]))
        self._train = np.empty(0, np.int64)
        if copies := int(held.sum()) - len(self._val):
            used += f", less {counted(copies, 'training sample')}"
        return used + ", which repeats the training set and so flatters the scores" * self._seen

    def load(self, recipe: Recipe, classes: Sequence[str]) -> Data:
        """The samples as the recipe wants them, with labels that index `classes`."""
        self.check_fits(recipe)
        self.warnings.merge(self._overlap)
        y = self._positions_in(classes)[self._labels] if self.classes else self._labels
        return replace(self._load(recipe, y), seen=self._seen)

    @abstractmethod
    def _hashes(self, recipe: Recipe | None) -> Array:
        """Of what each sample holds, without its label."""

    @abstractmethod
    def _propose(self, sides: Array) -> tuple[Array, str]:
        """A mask over the new samples that should be held out, and how it was chosen, in words."""

    @abstractmethod
    def _released_hold_out(self) -> Array: ...

    @abstractmethod
    def _load(self, recipe: Recipe, y: Array) -> Data: ...

    def _take_share(self, held: Array, held_from: str) -> None:
        share, samples = self._share, self._samples
        rest = np.flatnonzero(~held)
        self._train = rest[share.take(self._labels[rest])]
        self.description = f"{len(self._train):,} {samples}"
        self.description += f" in {counted(len(self.classes), 'class')}" if self.classes else ""
        if share.shard:
            present = len(np.unique(self._labels[self._train]))
            lacking = f", with {present} of them" if present < len(self.classes) else ""
            self.description += f" (shard {share.shard} of {len(rest):,}{lacking})"
            if share.split.kind == "classes" and share.shard.count * share.split.value < len(self.classes):
                self.warnings.add("Some classes are in no shard; raise K or N", f"--split {share.split}")
        self.description += f"; {len(self._val):,} held out {held_from}" if held.any() else "; none held out"

    def _check_held_out(self, held: Array) -> None:
        untrained = np.setdiff1d(self._labels[held], self._labels[~held])
        self.warnings.add(
            "These held-out classes have no training sample here; check the spelling, if no peer has them",
            *(quoted(self._label_names[label]) for label in untrained),
        )

    def _hold_out(self, held: Array, trained: Array) -> None:
        """Chooses the samples to score. The user's own validation set loses its copies of `trained` keys."""
        self._held, self._val, self._seen, self._overlap = held, np.flatnonzero(held), False, Notes()
        if not self._given:
            if self._origins is not None and among(self._origins[held], self._origins[~held]).any():
                self._overlap.add(
                    "Copies of held-out photos were trained on; for true scores, start anew with --fresh",
                    str(self.path),
                )
            return
        keys = self._keys[held]
        copies = among(keys, trained)
        if not copies.any():
            return
        # Equal rows are natural in a table of few values. Equal images never are.
        table = self.kind == "table"
        copied = not table or _beyond_chance(copies, trained)
        copied_table = table and copies.mean() > _COPIED and len(np.unique(keys)) >= _MANY_ROWS
        where = f"{np.count_nonzero(copies):,} of {len(copies):,} in {self._given[1]}"
        if copied_table or (copied and copies.all()):
            self._seen = True
            self._overlap.add(
                "Validation samples are training samples too, which flatters every score", where
            )
        elif copied:
            self._val, samples = self._val[~copies], "rows" if table else "images"
            self._overlap.add(f"Left out validation {samples} that are training {samples} too", where)

    def _positions_in(self, classes: Sequence[str]) -> Array:
        exact = {name: i for i, name in enumerate(classes)}
        loose = {fold(name): i for name, i in exact.items()}
        found = [exact.get(name, loose.get(fold(name), -1)) for name in self.classes]
        if unknown := [name for name, position in zip(self.classes, found) if position < 0]:
            raise UsageError(f"{self.path} has classes that the model lacks: {some_quoted(unknown)}.")
        return np.array(found, np.int64)

    def _fingerprint(self, samples: Array, content: Iterable[bytes]) -> str:
        """Of what the samples hold and their classes' names: not of paths, the recipe or the class list."""
        names = "\0".join(np.array(self._label_names, object)[self._labels[samples]])
        digest = hashlib.sha256(names.encode("utf-8", "replace"))
        for piece in content:
            digest.update(piece)
        return digest.hexdigest()[:32]

    def _sample_ids(self, samples: Array) -> Array:
        names = np.array([name_hash(fold(name)) for name in self._label_names], np.uint64)
        return numbered(mixed(self._keys[samples], names[self._labels[samples]]))


def _beyond_chance(copies: Array, trained: Array) -> bool:
    """A new row equals a training row about as often as a training row equals another (Good-Turing)."""
    counts = np.unique(trained, return_counts=True)[1]
    expected = len(copies) * counts[counts > 1].sum() / len(trained)
    return bool(np.count_nonzero(copies) > _CHANCE_FACTOR * expected + _CHANCE_ROWS)


def usual_spellings(classes: Iterable[str], notes: Notes) -> dict[str, str]:
    """Maps each class to the first one that differs from it only in letter case or a final full stop."""
    first: dict[str, str] = {}
    usual = {name: first.setdefault(fold(name), name) for name in classes}
    merged = (f"{quoted(name)} into {quoted(kept)}" for name, kept in usual.items() if name != kept)
    notes.add("Merged classes that differ only in letter case or a final full stop", *merged)
    bare: dict[str, str] = {}
    for name in first.values():
        like = bare.setdefault(
            re.sub(r"(?<=[^\W\d])[ _-](?=[^\W\d])|['\"]|(?<=\w\w\w)s\Z", "", fold(name)), name
        )
        alike = [f"{quoted(like)} and {quoted(name)}"] * (like != name)
        notes.add("These classes are nearly alike; if they are one, spell them alike", *alike)
    return usual
