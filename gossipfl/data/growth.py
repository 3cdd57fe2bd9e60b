"""How a built-in task's classes and categories grow, in one order on every device.

Of two lists the longer stands, or else the one that sorts first, and the other's names are appended. So a
list never gives way to a lesser one, and devices that keep merging all end on the same.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable, Sequence

from gossipfl.data.names import column_key, fold
from gossipfl.data.recipe import ANOMALY, MAX_CATEGORIES, Column, Recipe
from gossipfl.data.summary import Summary
from gossipfl.protocol.records import MAX_CLASSES, MAX_JSON_CHARS


@dataclass(frozen=True)
class TaskLayout:
    """All that decides the layout of a built-in model."""

    classes: tuple[str, ...]
    recipe: Recipe


def missing(names: Sequence[str], among: Sequence[str]) -> list[str]:
    known = set(map(fold, among))
    return [name for name in names if fold(name) not in known]


def without_categories(recipe: Recipe) -> Recipe:
    """Equal for two recipes of which either may grow into the other."""
    return _with_categories(recipe, lambda _, column: ("",))


def merged(a: TaskLayout, b: TaskLayout) -> TaskLayout | None:
    """The same for either order. None if they differ in more than that, or would grow past a limit."""
    if without_categories(a.recipe) != without_categories(b.recipe):
        return None
    recipe = _with_categories(
        a.recipe, lambda i, ours: merged_names(ours.categories, b.recipe.columns[i].categories)
    )
    classes = merged_names(a.classes, b.classes)
    return TaskLayout(classes, recipe) if len(classes) <= MAX_CLASSES and _within_limits(recipe) else None


def extended(layout: TaskLayout, classes: Sequence[str], data: Summary) -> TaskLayout:
    """With what the data needs at the end. Categories past a limit are left out, and read as empty cells."""
    found = {column_key(column.name): column.categories for column in data.columns}

    def categories(_: int, column: Column) -> Sequence[str]:
        new = missing(found.get(column_key(column.name), ()), column.categories)
        return (*column.categories, *new)[:MAX_CATEGORIES]

    recipe = _with_categories(layout.recipe, categories)
    grown = (*layout.classes, *missing(classes, layout.classes))
    return TaskLayout(grown, recipe if _within_limits(recipe) else layout.recipe)


def feature_names(recipe: Recipe) -> list[tuple[str, str]]:
    """The column and the category, if any, of each input of a table model."""
    return [(column_key(c.name), fold(category)) for c in recipe.columns for category in c.categories or [""]]


def merged_names(a: tuple[str, ...], b: tuple[str, ...]) -> tuple[str, ...]:
    first, second = sorted((a, b), key=lambda names: (-len(names), names))
    return (*first, *missing(second, first))


def _with_categories(recipe: Recipe, new: Callable[[int, Column], Sequence[str]]) -> Recipe:
    if recipe.task == ANOMALY:  # its inputs are its outputs too, and a new category is rightly unusual
        return recipe
    columns = (Column(c.name, tuple(new(i, c))) if c.categories else c for i, c in enumerate(recipe.columns))
    return replace(recipe, columns=tuple(columns))


def _within_limits(recipe: Recipe) -> bool:
    try:
        recipe.check()
    except ValueError:
        return False
    return len(recipe.to_json()) <= MAX_JSON_CHARS
