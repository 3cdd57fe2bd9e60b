"""Consecutive rows as one input."""

from __future__ import annotations

import numpy as np

from gossipfl.data.recipe import ANOMALY, Recipe
from gossipfl.weights.tensor_bytes import Array


class Windows:
    """Stands for an array of samples by rows by features, of which only each batch is ever made.

    A window that would begin before its stretch does repeats the stretch's first row.
    """

    def __init__(self, rows: Array, ends: Array, starts: Array, length: int) -> None:
        """`ends` are each window's last row, and `starts` the first row of its stretch."""
        self.shape, self.dtype = (len(ends), length, rows.shape[1]), rows.dtype
        self._rows, self._ends, self._starts, self._back = rows, ends, starts, np.arange(1 - length, 1)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, chosen: slice | Array) -> Array:
        return self._rows[np.maximum(self._ends[chosen, None] + self._back, self._starts[chosen, None])]


def rows_needed_before(recipe: Recipe) -> int:
    """For a row to be scored. A padded window's error says nothing of anomalies, so those take whole ones."""
    return recipe.window - 1 if recipe.task == ANOMALY else 0


def stretch_starts(files: Array, held: Array) -> Array:
    """For each row, where its stretch of one file and one side of the hold-out begins."""
    begins = np.ones(len(files), bool)
    begins[1:] = (files[1:] != files[:-1]) | (held[1:] != held[:-1])
    return np.maximum.accumulate(np.where(begins, np.arange(len(files)), 0))
