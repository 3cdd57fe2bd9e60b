"""A copy of everything that training changes."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Callable, Mapping, Sequence

import numpy as np

from gossipfl.weights import guards
from gossipfl.weights.layout import Layout, Role
from gossipfl.weights.tensor_bytes import Array, Tensors

# Copies arrays to where snapshots are kept. It may reuse the memory of its second argument.
Copier = Callable[[Mapping[str, Array], Mapping[str, Array]], Mapping[str, Array]]


@dataclass(frozen=True)
class OutlinedState:
    """An optimizer's state, or the like, as JSON and arrays, so that it needs no pickle."""

    outline: str = ""  # JSON that refers to `tensors` by name; empty when there is no state
    tensors: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """The model's tensors and the optimizer's state, at one moment."""

    tensors: Mapping[str, Array]  # on disk or a GPU, they are fetched at each look
    optimizer: OutlinedState = field(default_factory=OutlinedState)
    local: OutlinedState = field(
        default_factory=OutlinedState
    )  # private tensors, and the objects of `state=`


@dataclass(frozen=True)
class LiveView:
    """What a snapshot would hold. The arrays may be the live ones, or be fetched from a GPU at each look."""

    tensors: Mapping[str, Array]
    outline: str
    optimizer: Mapping[str, Array]
    local_outline: str = ""
    local: Mapping[str, Array] = field(default_factory=dict)

    def joint_peak(self, tensors: Mapping[str, Array], names: Sequence[str]) -> float:
        """For the guards. `tensors` is one of this view's two mappings."""
        return guards.joint_peak(tensors, names)

    def optimizer_bytes(self) -> int:
        return sum(array.nbytes for array in self.optimizer.values())

    def copy_over(self, old: Snapshot, copier: Copier) -> Snapshot:
        """Reuses the old snapshot's memory, so that there are never two."""
        optimizer = OutlinedState(self.outline, copier(self.optimizer, old.optimizer.tensors))
        local = OutlinedState(self.local_outline, copier(self.local, old.local.tensors) if self.local else {})
        return Snapshot(copier(self.tensors, old.tensors), optimizer, local)


def copied(tensors: Mapping[str, Array], room: Mapping[str, Array] | None = None) -> Tensors:
    """Overwrites those arrays in `room` that fit and are writeable."""
    copies = {}
    for name, array in tensors.items():
        old = room.get(name) if room else None
        if old is None or (old.shape, old.dtype) != (array.shape, array.dtype) or not old.flags.writeable:
            old = np.empty(array.shape, array.dtype)
        old[...] = array
        copies[name] = old
    return copies


def start_id(layout: Layout, tensors: Mapping[str, Array]) -> str:
    """Names a model's first weights. Models may be averaged only if they grew from the same ones."""
    digest = hashlib.sha256()
    for spec in layout.tensors:
        if spec.role is not Role.UNMIXED:
            digest.update(np.ascontiguousarray(tensors[spec.name], np.float32).reshape(-1).data)
    return digest.hexdigest()[:16]
