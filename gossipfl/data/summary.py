"""What nodes tell each other about their data before training, and the recipe they all derive from it."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, replace
from typing import Sequence, Tuple

import msgspec

from gossipfl.data.names import column_key, union_classes
from gossipfl.data.recipe import (
    CLASSIFY,
    MIN_IMGSZ,
    REGRESS,
    SMALL_MODELS,
    WINDOW_MODEL,
    Column,
    Recipe,
    Scaling,
)
from gossipfl.errors import UsageError
from gossipfl.protocol.records import MAX_JSON_CHARS

MAX_VALUE = 1e30  # leaves float32 room to subtract a mean
MAX_COUNT = 2**40
SMALL_MODEL_IMGSZ = 64  # the default's cap: the small models gain little from more, and slow down a lot
# Below 64, torchvision's last feature maps are 1x1, where BatchNorm cannot train on one image.
TORCHVISION_IMGSZ = (64, 224)
_FIXED_IMGSZ = {"inception": 299, "maxvit": 224, "vit": 224}


@dataclass(frozen=True)
class ColumnSummary:
    """One node's statistics of a column, in a form that can be pooled."""

    name: str
    count: int = 0  # of the training rows that hold a number here
    mean: float = 0.0
    m2: float = 0.0  # the sum of squared differences from the mean
    categories: Tuple[str, ...] = ()


@dataclass(frozen=True)
class Summary:
    """What one node's data looks like: the images' size, or the table's columns."""

    kind: str
    size: int = 0  # a typical image's longer side
    channels: int = 0
    columns: Tuple[ColumnSummary, ...] = ()
    label: str = ""
    file_columns: Tuple[str, ...] = ()
    task: str = CLASSIFY
    target: ColumnSummary = ColumnSummary("")  # of a regression

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


def agree(
    summaries: Sequence[str], *, model: str | None, imgsz: int | None, window: int = 1
) -> tuple[Recipe, Scaling | None]:
    """Ours comes first, and only decides which others count. The order changes nothing else."""
    try:
        ours = _parse(summaries[0])
        # Sorted, because float addition depends on order and every node must get the same bits.
        fleet = sorted([ours, *_alike(ours, summaries[1:])], key=Summary.to_json)
        if ours.kind == "images":
            recipe, scaling = replace(_image_recipe(fleet, model or "cnn", imgsz), window=window), None
        elif imgsz is not None:
            raise ValueError("--imgsz is for images, and this is a table")
        else:
            recipe, scaling = _table_recipe(fleet, model or (WINDOW_MODEL if window > 1 else "mlp"), window)
        recipe.check()
        if len(recipe.to_json()) > MAX_JSON_CHARS:
            raise ValueError("its text columns hold too much text; --ignore some")
    except ValueError as error:
        raise UsageError(f"Cannot make a model for this data: {error}.") from None
    return recipe, scaling


def _parse(text: str) -> Summary:
    if len(text) > MAX_JSON_CHARS:
        raise ValueError("its text columns hold too much text; --ignore some")
    try:
        summary = msgspec.json.decode(text, type=Summary)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"its summary is malformed ({error})") from None
    if summary.kind == "images":
        possible = 1 <= summary.size <= MAX_COUNT and summary.channels in (1, 3)
    else:
        columns = tuple(Column(column.name, column.categories) for column in summary.columns)
        Recipe(summary.kind, "mlp", 0, 0, columns, summary.label, summary.file_columns, summary.task).check()
        possible = all(
            0 <= c.count <= MAX_COUNT
            and abs(c.mean) <= 2 * MAX_VALUE
            and 0 <= c.m2 <= c.count * 4 * MAX_VALUE**2
            for c in (*summary.columns, summary.target)
        )
    if not possible:
        raise ValueError("its summary holds impossible figures")
    return summary


def _alike(ours: Summary, texts: Sequence[str]) -> list[Summary]:
    mine = {column_key(column.name): column for column in ours.columns}
    alike = []
    for text in texts:
        try:
            theirs = _parse(text)
        except ValueError:
            continue
        columns = {column_key(column.name): column for column in theirs.columns}
        if (theirs.kind, theirs.task, columns.keys()) != (ours.kind, ours.task, mine.keys()):
            continue
        pairs = [(mine[key], columns[key]) for key in mine]
        if not any((a.count and b.categories) or (b.count and a.categories) for a, b in pairs):
            alike.append(theirs)
    return alike


def _image_recipe(fleet: Sequence[Summary], model: str, imgsz: int | None) -> Recipe:
    small = model in SMALL_MODELS
    if imgsz is None:
        least, most = (MIN_IMGSZ, SMALL_MODEL_IMGSZ) if small else TORCHVISION_IMGSZ
        typical = statistics.median_high(summary.size for summary in fleet)
        imgsz = _FIXED_IMGSZ.get(model.partition("_")[0], min(max(typical, least), most))
    return Recipe("images", model, imgsz, max(summary.channels for summary in fleet) if small else 3)


def _table_recipe(fleet: Sequence[Summary], model: str, window: int) -> tuple[Recipe, Scaling]:
    layouts = [summary.file_columns for summary in fleet]
    usual = min(fleet, key=lambda summary: (-layouts.count(summary.file_columns), summary.file_columns))
    by_name = [{column_key(column.name): column for column in summary.columns} for summary in fleet]
    columns = []
    moments: list[tuple[float, float]] = []
    for name in (column.name for column in usual.columns):
        parts = [node[column_key(name)] for node in by_name]
        column = Column(name, union_classes(part.categories for part in parts))
        columns.append(column)
        # One-hot features are left alone: standardising would make a rare category huge.
        moments += [(0.0, 1.0)] * column.width if column.categories else [_pool(parts)]
    moments += [_pool([summary.target for summary in fleet])] * (usual.task == REGRESS)
    recipe = Recipe("table", model, 0, 0, tuple(columns), usual.label, usual.file_columns, usual.task, window)
    return recipe, Scaling(tuple(mean for mean, _ in moments), tuple(std for _, std in moments))


def _pool(parts: Sequence[ColumnSummary]) -> tuple[float, float]:
    count = sum(part.count for part in parts)
    if not count:
        return 0.0, 1.0
    mean = math.fsum(part.count * part.mean for part in parts) / count
    std = math.sqrt(math.fsum(part.m2 + part.count * (part.mean - mean) ** 2 for part in parts) / count)
    # A spread that float32 cannot resolve is rounding in a constant column, and must not be magnified.
    return mean, std if std > max(abs(mean) * 1e-7, 1 / MAX_VALUE) else 1.0
