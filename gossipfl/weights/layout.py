"""What a model consists of. Two nodes mix only if their layouts are equal."""

from __future__ import annotations

import hashlib
import json
import math
from dataclasses import dataclass
from enum import Enum
from typing import Dict, Mapping, Sequence, Tuple

import msgspec
from msgspec import Meta
from typing_extensions import Annotated

from gossipfl.errors import UsageError
from gossipfl.weights.tensor_bytes import Array

MAX_VALUES = 2**29  # 2 GiB as float32
# These two keep a model's description within a message, and within a file's header.
MAX_TENSORS = 20_000
MAX_TEXT_BYTES = 4 * 2**20  # of tensor names, class names and the recipe together, as JSON
MAX_DIMENSIONS = 64  # as in NumPy
_SMALL_VALUES = 2**22  # 16 MiB as float32
_SHOWN = 4  # differing entries named in one message
_SHOWN_CHARS = 300  # of each

_Side = Annotated[int, Meta(ge=0, le=2**62)]


class Role(str, Enum):
    """How a tensor takes part in mixing."""

    WEIGHT = "weight"  # trained; a pull is added to it
    BUFFER = "buffer"  # a running statistic; interpolated
    UNMIXED = "unmixed"  # a counter, a mask or a tied weight's second name; moves only with a whole model


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of a layout."""

    name: str
    shape: Annotated[Tuple[_Side, ...], Meta(max_length=MAX_DIMENSIONS)]
    role: Role

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """What a model is, apart from its values. Only nodes with equal layouts mix."""

    tensors: Annotated[Tuple[TensorSpec, ...], Meta(max_length=MAX_TENSORS)]  # sorted by name
    classes: Annotated[Tuple[str, ...], Meta(max_length=MAX_TEXT_BYTES // 4)] = ()
    recipe: str = ""  # a built-in task's JSON account of its model and inputs
    # The name and hash of each frozen tensor that is left out
    base: Annotated[Tuple[Tuple[str, str], ...], Meta(max_length=MAX_TENSORS)] = ()

    def __post_init__(self) -> None:
        """Refuses at the start what no peer would accept, and no checkpoint could hold."""
        if len(self.tensors) > MAX_TENSORS:
            raise UsageError(
                f"The model has {len(self.tensors):,} tensors, and the limit is {MAX_TENSORS:,}."
            )
        texts = [*(spec.name for spec in self.tensors), *self.classes, self.recipe]
        if sum(map(len, texts)) > MAX_TEXT_BYTES or len(json.dumps(texts)) > MAX_TEXT_BYTES:
            raise UsageError(
                f"The model's tensor and class names are over the limit of {MAX_TEXT_BYTES:,} bytes."
            )
        for text in texts:
            if not text.isascii() and text.encode(errors="replace").decode() != text:
                raise UsageError(f"The model has a class or tensor named {text[:40]!r}, which is not UTF-8.")

    @property
    def size(self) -> int:
        return sum(spec.size for spec in self.tensors)

    @property
    def small(self) -> bool:
        """Whether a few more copies of the model are no burden."""
        return self.size <= _SMALL_VALUES

    def digest(self) -> str:
        fields: dict[str, object] = {"tensors": self.tensors, "classes": self.classes, "recipe": self.recipe}
        if self.base:  # without one, the digest is that of the first release
            fields["base"] = self.base
        return hashlib.sha256(json.dumps(msgspec.to_builtins(fields)).encode()).hexdigest()[:16]

    def fits(self, tensors: Mapping[str, Array]) -> bool:
        shapes = {name: array.shape for name, array in tensors.items()}
        return shapes == {spec.name: spec.shape for spec in self.tensors} and all(
            spec.role is Role.UNMIXED or tensors[spec.name].dtype.kind == "f" for spec in self.tensors
        )

    def differences(self, theirs: Layout, owner: str) -> list[str]:
        """Sentences on how `theirs`, which belongs to `owner`, differs from this layout."""
        return [
            *_class_differences(self.classes, theirs.classes, owner),
            *_tensor_differences(self.tensors, theirs.tensors, owner),
            *_base_differences(dict(self.base), dict(theirs.base), owner),
            *_recipe_differences(self.recipe, theirs.recipe, owner),
        ]


def listing(items: Sequence[str], *, quoted: bool = True) -> str:
    """The first few items, for a message."""
    shown = ", ".join(
        f'"{item[:_SHOWN_CHARS]}"' if quoted else item[:_SHOWN_CHARS] for item in items[:_SHOWN]
    )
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


def _base_differences(ours: Mapping[str, str], theirs: Mapping[str, str], owner: str) -> list[str]:
    if bool(ours) != bool(theirs):
        return [f'Only {"this node" if ours else owner} has share="trainable".']
    changed = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
    found = [f"other values in {listing(changed)}"] * bool(changed) + _one_sided(list(ours), list(theirs))
    return [f"{owner} has another frozen base: {'; '.join(found)}."] if found else []


def _recipe_differences(ours: str, theirs: str, owner: str) -> list[str]:
    if ours == theirs:
        return []
    here, there = recipe_settings(ours), recipe_settings(theirs)
    if not here or not there:
        return [f"Only {'this node' if here else owner} runs a built-in task."]
    differing = differing_settings(here, there).items()
    changed = [f"{key} is {a:.80} here and {b:.80} there" for key, (a, b) in differing]
    return [f"{owner} runs another task: {listing(changed, quoted=False)}."]


def differing_settings(a: Mapping[str, str], b: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    keys = (key for key in sorted({*a, *b}) if a.get(key) != b.get(key))
    return {key: (a.get(key, "null"), b.get(key, "null")) for key in keys}


def recipe_settings(recipe: str) -> dict[str, str]:
    """Each value stays JSON, as a peer's may be too deep to compare or print."""
    try:
        settings = msgspec.json.decode(recipe, type=Dict[str, msgspec.Raw])
    except (ValueError, RecursionError, msgspec.DecodeError):
        return {}
    return {key: bytes(value).decode() for key, value in settings.items()}
