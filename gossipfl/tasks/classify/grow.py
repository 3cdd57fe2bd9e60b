"""An earlier model's weights in a layout with more classes or categories. It predicts what it did."""

from __future__ import annotations

from typing import Hashable, Sequence

import numpy as np

from gossipfl.data.growth import TaskLayout, feature_names, without_categories
from gossipfl.data.names import fold
from gossipfl.data.recipe import Recipe
from gossipfl.errors import UsageError
from gossipfl.store.model_file import ModelFile
from gossipfl.weights.tensor_bytes import Array, Tensors

_TABLE_INPUTS = {
    "0.mean": 0.0,
    "0.std": 1.0,
    "1.weight": 0.0,
}  # the value for a new feature, on the last axis
_MARGINS = {"weight": 0.0, "bias": 1.0}  # of a new class's logit, below the mean of the others


def grow(
    layout: TaskLayout, shapes: dict[str, tuple[int, ...]], old: ModelFile, heads: Sequence[str] = ()
) -> Tensors:
    """`shapes` are those of the layout's state dict, in its order. Raises ValueError for any other model.

    `old` may hold only the shared tensors, or only the private ones. The head is the last layer by default.
    A new output is the mean of the old ones, less a margin. So it never wins, and is near enough to learn.
    """
    try:
        recipe = Recipe.from_json(old.recipe)
    except UsageError:
        raise ValueError("it is not from a built-in task") from None
    if without_categories(recipe) != without_categories(layout.recipe) or old.tensors.keys() - shapes.keys():
        raise ValueError("it is another model, or takes other inputs")
    tensors = dict(old.tensors)
    if recipe.kind == "table":
        before, after = feature_names(recipe), feature_names(layout.recipe)
        for name in _TABLE_INPUTS.keys() & tensors.keys():
            tensors[name] = _by_name(tensors[name].T, before, after, _TABLE_INPUTS[name]).T
    last = next(name for name in reversed(shapes) if name.endswith(".weight"))[: -len(".weight")]
    had, has = list(map(fold, old.classes)), list(map(fold, layout.classes))
    margins = {f"{head}.{part}": margin for head in heads or [last] for part, margin in _MARGINS.items()}
    for name in margins.keys() & tensors.keys() if has else ():
        # Row by row, as the order in which NumPy's own sum adds may differ between processors.
        mean = sum(row.astype(np.float64) for row in np.atleast_1d(tensors[name])) / max(len(had), 1)
        tensors[name] = _by_name(tensors[name], had, has, mean - margins[name])
    if any(array.shape != shapes[name] for name, array in tensors.items()):
        raise ValueError("its tensors do not fit its recipe")
    return {name: np.require(array, requirements="C") for name, array in tensors.items()}


def _by_name(rows: Array, before: Sequence[Hashable], after: Sequence[Hashable], new: Array | float) -> Array:
    position = {name: i for i, name in enumerate(after)}
    if not before or rows.shape[:1] != (len(set(before)),) or not position.keys() >= set(before):
        raise ValueError("it has classes or categories that this model lacks")
    grown = np.full((len(after), *rows.shape[1:]), new, rows.dtype)
    grown[[position[name] for name in before]] = rows
    return grown
