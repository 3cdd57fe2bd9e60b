"""What a model consists of. Two nodes mix only if their layouts are equal."""

from __future__ import annotations

import hashlib
import json
import math
from dataclasses import dataclass
from enum import Enum
from typing import Any, Mapping, Sequence, Tuple

import msgspec

from gossipfl.weights.tensor_bytes import Array

MAX_VALUES = 2**29  # 2 GiB as float32
_SMALL_VALUES = 2**22  # 16 MiB as float32
_SHOWN = 4  # differing entries named in one message


class Role(str, Enum):
    WEIGHT = "weight"  # trained; a pull is added to it
    BUFFER = "buffer"  # a running statistic; interpolated
    UNMIXED = (
        "unmixed"  # a counter, a mask or the second name of a tied weight; moves only with a whole model
    )


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: Tuple[int, ...]
    role: Role

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    tensors: Tuple[TensorSpec, ...]  # sorted by name
    classes: Tuple[str, ...] = ()
    recipe: str = ""  # a built-in task's JSON account of its model and inputs

    @property
    def size(self) -> int:
        return sum(spec.size for spec in self.tensors)

    @property
    def small(self) -> bool:
        """Whether a few more copies of the model are no burden."""
        return self.size <= _SMALL_VALUES

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(msgspec.to_builtins(self)).encode()).hexdigest()[:16]

    def fits(self, tensors: Mapping[str, Array]) -> bool:
        return {name: array.shape for name, array in tensors.items()} == {
            spec.name: spec.shape for spec in self.tensors
        }

    def differences(self, theirs: Layout, owner: str) -> list[str]:
        """Sentences on how `theirs`, which belongs to `owner`, differs from this layout."""
        return [
            *_class_differences(self.classes, theirs.classes, owner),
            *_tensor_differences(self.tensors, theirs.tensors, owner),
            *_recipe_differences(self.recipe, theirs.recipe, owner),
        ]


def listing(items: Sequence[str], *, quoted: bool = True) -> str:
    """The first few items, for a message."""
    shown = ", ".join(f'"{item}"' if quoted else item for item in items[:_SHOWN])
    return shown if len(items) <= _SHOWN else f"{shown} and {len(items) - _SHOWN} more"


def _one_sided(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    sides = (("there", ours, set(theirs)), ("here", theirs, set(ours)))
    absent = ((where, [name for name in names if name not in other]) for where, names, other in sides)
    return [f"missing {where}: {listing(names)}" for where, names in absent if names]


def _class_differences(ours: Sequence[str], theirs: Sequence[str], owner: str) -> list[str]:
    if ours == theirs:
        return []
    missing = _one_sided(ours, theirs)
    if missing or len(ours) != len(theirs):
        count = "1 class" if len(theirs) == 1 else f"{len(theirs)} classes"
        return ["; ".join([f"{owner} has {count} and this node has {len(ours)}", *missing]) + "."]
    swapped = [f'{i} is "{a}" here and "{b}" there' for i, (a, b) in enumerate(zip(ours, theirs)) if a != b]
    return [f"{owner} has the classes in another order: class {listing(swapped, quoted=False)}."]


def _tensor_differences(ours: Sequence[TensorSpec], theirs: Sequence[TensorSpec], owner: str) -> list[str]:
    found = _one_sided([spec.name for spec in ours], [spec.name for spec in theirs])
    by_name = {spec.name: spec for spec in theirs}
    changed = []
    for spec in ours:
        other = by_name.get(spec.name, spec)
        if other.shape != spec.shape:
            changed.append(f'"{spec.name}" is {list(spec.shape)} here and {list(other.shape)} there')
        elif other.role != spec.role:
            changed.append(f'"{spec.name}" is of kind {spec.role.value} here and {other.role.value} there')
    if changed:
        found.append(listing(changed, quoted=False))
    return [f"{owner} has other tensors: {'; '.join(found)}."] if found else []


def _recipe_differences(ours: str, theirs: str, owner: str) -> list[str]:
    if ours == theirs:
        return []
    here, there = _settings(ours), _settings(theirs)
    if not here or not there:
        return [f"Only {'this node' if here else owner} runs a built-in task."]
    changed = [
        f"{key} is {json.dumps(here.get(key)):.80} here and {json.dumps(there.get(key)):.80} there"
        for key in sorted({*here, *there})
        if here.get(key) != there.get(key)
    ]
    return [f"{owner} runs another task: {listing(changed, quoted=False)}."]


def _settings(recipe: str) -> dict[str, Any]:
    try:
        settings = json.loads(recipe)
    except (ValueError, RecursionError):
        return {}
    return settings if isinstance(settings, dict) else {}
