"""A table as a source: its labels, what is held out, and the statistics that peers pool."""

from __future__ import annotations

from itertools import compress
from pathlib import Path
from typing import Iterator

import numpy as np

from gossipfl.data.holdout import HELD, NEW, HoldOut, drawn, mixed, numbered
from gossipfl.data.names import column_key, counted, name_hash, quoted, some, some_quoted
from gossipfl.data.notes import Notes
from gossipfl.data.reading import Reading
from gossipfl.data.recipe import ANOMALY, CLASSIFY, REGRESS, Column, Recipe
from gossipfl.data.source import Data, Source
from gossipfl.data.split import Share, hold_out
from gossipfl.data.summary import ColumnSummary, Summary
from gossipfl.data.tables.features import (
    Feature,
    check_kind,
    encode,
    read_dates,
    read_feature,
)
from gossipfl.data.tables.labels import read_labels, read_targets
from gossipfl.data.tables.order import Giveaway, blocks, fixes_label, giveaway, holds_dates, is_recording
from gossipfl.data.tables.table_files import TableFiles
from gossipfl.data.tables.whole_files import released_whole_files, whole_files
from gossipfl.data.tables.windows import Windows, rows_needed_before, stretch_starts
from gossipfl.errors import UsageError
from gossipfl.weights.tensor_bytes import Array

_CONTEXT_ROWS = 8  # that tell a window from others


class Table(Source):
    """A data set of table rows, labelled by one column.

    The samples are the rows with a label. The features keep every row, since a window takes those between.
    """

    kind = "table"

    def __init__(self, path: Path, files: TableFiles, share: Share, notes: Notes, reading: Reading) -> None:
        count, self._task = sum(len(sheet.lines) for sheet in files.sheets.values()), reading.task
        labels = read_labels(path, files, notes) if self._task == CLASSIFY else [""] * count
        targets = read_targets(path, files, notes) if self._task == REGRESS else np.zeros(count)
        skipped = (
            {"", *reading.skipped_classes(set(labels) - {""}, notes)} if self._task == CLASSIFY else set()
        )
        labelled = np.array([label not in skipped for label in labels]) & ~np.isnan(targets)
        super().__init__(path, list(compress(labels, labelled)), share, notes)
        self._label, self._file_columns, self._targets = files.label, files.file_columns, targets[labelled]
        names = self._names = list(files.sheets)
        self._sample_rows, self._window = np.flatnonzero(labelled), 1
        self._file_of_row = np.repeat(np.arange(len(names)), [len(s.lines) for s in files.sheets.values()])
        file_of = self._file_of_row[labelled]
        self._rows_of = np.split(np.arange(len(file_of)), np.searchsorted(file_of, np.arange(1, len(names))))
        self._read_features(files, file_of)
        held: Array = np.isin(file_of, [names.index(name) for name in files.held_out])
        if held.all():
            raise UsageError(f"No training row in {path} has a label in column {quoted(files.label)}.")
        self._given = (held, some(files.held_out, 2)) if held.any() else None
        self._samples = f"rows of {counted(len(self._offered), 'column')}"
        self.divide(HoldOut())

    def _read_features(self, files: TableFiles, file_of: Array) -> None:
        """Dates, clocks and ids are not offered to a new model. An older one still gets them."""
        self._features: dict[str, Feature] = {}
        self._left_out: dict[str, str] = {}  # by name, why
        self._recording = False
        for name in files.features:
            pieces, key = files.pieces(name), column_key(name)
            dates = holds_dates(name, pieces)
            feature = read_dates(name, pieces) if dates else read_feature(name, pieces, self.warnings)
            self._features[key], feature = feature, self._of_samples(feature)
            found = Giveaway.DATE if dates else giveaway(feature, file_of, self._labels)
            self._recording |= found in (Giveaway.DATE, Giveaway.CLOCK)
            if found is Giveaway.SUSPECT:
                problem = (
                    "These columns count the rows, or look like clocks or ids, and can give the label away"
                )
                self.warnings.add(f"{problem}; consider --ignore", quoted(name))
            elif found:
                self._left_out[name] = "dates or times" if found is Giveaway.DATE else "clocks or ids"
            elif fixes_label(feature, self._labels if self.classes else self._targets):
                problem = "These columns stay the same for long runs of rows, and give the label away"
                self.warnings.add(f"{problem}; if they name a session or a file, pass --ignore", quoted(name))
            if not (dates or feature.column.categories) and np.isnan(feature.values).all():
                self.warnings.add("These columns are empty", quoted(name))
        self._offered = [
            key for key, each in self._features.items() if each.column.name not in self._left_out
        ]
        if not self._offered:
            raise UsageError(
                f"{self.path} has only dates, clocks or ids to learn from: {some_quoted(self._left_out)}."
            )
        offered = (self._of_samples(self._features[key]) for key in self._offered)
        self._recording = self._recording or is_recording(offered, file_of, self._labels)

    def _of_samples(self, feature: Feature) -> Feature:
        return Feature(feature.column, feature.values[self._sample_rows])

    def summary(self) -> str:
        rows = self._sample_rows[self._train]
        columns = tuple(_summarise(self._features[key], rows) for key in self._offered)
        target = _summarise(Feature(Column(""), self._targets), self._train)
        return Summary(
            self.kind, 0, 0, columns, self._label, self._file_columns, self._task, target
        ).to_json()

    def check_fits(self, recipe: Recipe) -> None:
        super().check_fits(recipe)
        if recipe.task != self._task:
            raise UsageError(
                f"The model is for --task {recipe.task}. Pass that on every node, or another --name."
            )
        missing = [column.name for column in recipe.columns if column_key(column.name) not in self._features]
        if missing:
            raise UsageError(
                f"The model takes columns that {self.path} does not offer: {some_quoted(missing)}. "
                f"Its features are {some_quoted(f.column.name for f in self._features.values())}, with the "
                f"label {quoted(self._label)}. Use the same header, --label and --ignore on every node."
            )
        for column in recipe.columns:
            check_kind(self._features[column_key(column.name)], column)

    def _take_share(self, held: Array, held_from: str) -> None:
        super()._take_share(held, held_from)
        shown = self._label if self._label.isdigit() else quoted(self._label)
        if self._task != ANOMALY:
            self.description += f"; the {'label' if self.classes else 'target'} is column {shown}"

    def _hashes(self, recipe: Recipe | None) -> Array:
        """Of the columns that the model takes, in any order and however their cells are written."""
        keys = np.zeros(len(self._file_of_row), np.uint64)
        for key in sorted([column_key(c.name) for c in recipe.columns] if recipe else self._offered):
            column, values = self._features[key].column, self._features[key].values
            if column.categories:
                cells = np.array([*map(name_hash, column.categories), 0], np.uint64)[values]
            else:  # as the model gets them, so that the last digit of another export does not count
                bits = (values.astype("<f4") + np.float32(0)).view("<u4").astype(np.uint64) + np.uint64(1)
                cells = np.where(np.isnan(values), np.uint64(0), bits)
            keys = mixed(keys, cells)
        self._window, of_rows = recipe.window if recipe else 1, keys
        starts = stretch_starts(self._file_of_row, np.zeros(len(keys), bool))
        for back in range(1, _CONTEXT_ROWS if self._window > 1 else 1):  # a coarse sensor repeats single rows
            keys = mixed(keys, of_rows[np.maximum(np.arange(len(keys)) - back, starts)])
        return keys[self._sample_rows]

    def _propose(self, sides: Array) -> tuple[Array, str]:
        in_blocks = self._recording or self._window > 1
        by_row = blocks(self._rows_of, self._window) if in_blocks else drawn(numbered(self._keys))
        whole = whole_files(self._names, self._rows_of, self._keys, self._labels, sides)
        if whole is None:
            return by_row, "in blocks of consecutive rows" if in_blocks else "at random"
        return np.where(whole == NEW, by_row, whole == HELD), "as whole files"

    def _released_hold_out(self) -> Array:
        held = released_whole_files(self._names, self._rows_of, self._labels)
        return hold_out(self._labels) if held is None else held

    def _load(self, recipe: Recipe, y: Array) -> Data:
        wanted = [column_key(column.name) for column in recipe.columns]
        for key, feature in self._features.items():
            name, reason = quoted(feature.column.name), self._left_out.get(feature.column.name)
            if reason and key in wanted:
                self.warnings.add(f"The model takes {reason}; for true scores, start anew with --fresh", name)
            elif reason:
                self.warnings.add(
                    f"Left out {reason}, as --ignore would, since they give the label away", name
                )
            elif key not in wanted:
                self.warnings.add("Left out columns that the model does not take", name)
        features, parts = [self._features[key] for key in wanted], [self._train, self._val]
        if recipe.window == 1:
            train_x, val_x = (
                encode(features, recipe.columns, self._sample_rows[part], self.warnings) for part in parts
            )
        else:
            rows, ends = np.arange(len(self._file_of_row)), self._sample_rows
            x = encode(features, recipe.columns, rows, self.warnings)
            # A row with no label is on the side of the next sample, whose window it leads up to.
            held = self._held[np.searchsorted(ends[:-1], rows)]
            starts = stretch_starts(self._file_of_row, held)[ends]
            parts = [part[(ends - starts)[part] >= rows_needed_before(recipe)] for part in parts]
            if any(len(before) and not len(after) for before, after in zip((self._train, self._val), parts)):
                raise UsageError(
                    f"{self.path} has too few consecutive rows for --window {recipe.window}. Lower it."
                )
            train_x, val_x = (Windows(x, ends[part], starts[part], recipe.window) for part in parts)
        (train, val), y = parts, y if self.classes else self._targets.astype(np.float32)
        data_id = self._fingerprint(self._train, self._content(sorted(wanted)))
        return Data(train_x, y[train], val_x, y[val], data_id, self._sample_ids(train))

    def _sample_ids(self, samples: Array) -> Array:
        ids = super()._sample_ids(samples)
        return mixed(ids, self._targets[samples].astype("<f4").view("<u4")) if self._task == REGRESS else ids

    def _content(self, keys: list[str]) -> Iterator[bytes]:
        yield self._targets[self._train].astype("<f8").tobytes() if self._task == REGRESS else b""
        for feature in map(self._features.__getitem__, keys):
            yield "\0".join(feature.column.categories).encode()
            values = feature.values[self._sample_rows[self._train]]
            yield np.nan_to_num(values.astype("<f8") + 0.0, nan=np.inf).tobytes()


def _summarise(feature: Feature, rows: Array) -> ColumnSummary:
    name, categories = feature.column.name, feature.column.categories
    values = feature.values[rows]
    if categories:
        return ColumnSummary(name, categories=tuple(categories[i] for i in np.unique(values) if i >= 0))
    values = values[~np.isnan(values)]
    if not len(values):
        return ColumnSummary(name)
    mean = float(values.mean())
    return ColumnSummary(name, len(values), mean, float(np.square(values - mean).sum()))
