"""Model files to and from the tensors of one layout. Every method may run in a worker thread."""

from __future__ import annotations

import contextlib
import hashlib
from typing import Mapping

import numpy as np

from gossipfl.adapters.portable.sharing import PRIVATE_PREFIX
from gossipfl.node.model.enrolment import Grow
from gossipfl.store.model_file import ModelFile, dump_model, parse_model
from gossipfl.weights import guards
from gossipfl.weights.layout import Layout
from gossipfl.weights.snapshot import OutlinedState
from gossipfl.weights.tensor_bytes import Array, Tensors


class ModelFiles:
    """A version from before a class was added is grown to fit."""

    def __init__(self, layout: Layout, grow: Grow | None) -> None:
        self._layout, self._grow = layout, grow

    def dump(self, tensors: Mapping[str, Array]) -> tuple[bytes, str]:
        """The file and its hash."""
        data = dump_model(ModelFile(dict(tensors), self._layout.classes, self._layout.recipe))
        return data, hashlib.sha256(data).hexdigest()

    def parse(self, data: bytes, sha256: str = "", comparable: Mapping[str, Array] | None = None) -> Tensors:
        """Raises ValueError if it is unusable. `comparable` is ours, if that is about as far trained."""
        if sha256 and hashlib.sha256(data).hexdigest() != sha256:
            raise ValueError("it does not have the announced hash")
        tensors = self.fit(parse_model(data))
        largest = guards.check_model(self._layout, tensors)
        if comparable:
            guards.check_replacement(guards.check_model(self._layout, comparable), largest)
        return tensors

    def fit(self, model: ModelFile) -> Tensors:
        tensors = self._grown(model)
        if not self._layout.fits(tensors):
            raise ValueError("its tensors are not those of the layout")
        return tensors

    def dump_private(self, local: OutlinedState) -> bytes:
        """A model file of the private tensors. Empty if there are none."""
        private = {name[len(PRIVATE_PREFIX) :]: each for name, each in private_in(local).items()}
        return self.dump(private)[0] if private else b""

    def parse_private(self, data: bytes) -> Tensors:
        """Named as in a snapshot's local state. Empty if there is no file, or it is unusable."""
        with contextlib.suppress(ValueError):
            return {PRIVATE_PREFIX + name: each for name, each in self._grown(parse_model(data)).items()}
        return {}

    def needs_growing(self, model: ModelFile) -> bool:
        return (model.classes, model.recipe) != (self._layout.classes, self._layout.recipe)

    def average(self, theirs: Tensors, ours: Mapping[str, Array], our_share: float) -> Tensors:
        """Integer tensors, such as counters, stay theirs."""
        averaged = dict(theirs)
        for spec in self._layout.tensors:
            a, b = theirs[spec.name], ours[spec.name]
            if a.dtype.kind == "f":
                with np.errstate(invalid="ignore"):  # a mask may hold infinities
                    averaged[spec.name] = np.where(a == b, a, a + (b - a) * our_share).astype(a.dtype)
        return averaged

    def _grown(self, model: ModelFile) -> Tensors:
        if not self.needs_growing(model):
            return model.tensors
        if not self._grow:
            raise ValueError("it is for other classes or inputs")
        return self._grow(model)


def private_in(local: OutlinedState) -> Tensors:
    return {name: local.tensors[name] for name in local.tensors if name.startswith(PRIVATE_PREFIX)}


def with_private(local: OutlinedState, private: Tensors) -> OutlinedState:
    """The objects of `state=` stay as they are."""
    return OutlinedState(local.outline, {**local.tensors, **private}) if private else local
