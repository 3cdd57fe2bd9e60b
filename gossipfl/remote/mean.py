"""The weighted mean of several nodes' models."""

from __future__ import annotations

import numpy as np

from gossipfl.store.model_file import ModelFile, dump_model, parse_model


class RunningMean:
    """Takes one model file at a time. Tensors that are not floats stay the first one's."""

    def __init__(self) -> None:
        self._mean: ModelFile | None = None
        self._weight = 0.0

    def add(self, data: bytes, weight: float) -> bool:
        """Returns False for a file that is damaged or of another model."""
        try:
            model = parse_model(data)
        except ValueError:
            return False
        mean = self._mean = self._mean or model
        if _form(model) != _form(mean):
            return False
        self._weight += weight
        for name, ours in mean.tensors.items():
            theirs = model.tensors[name]
            if ours.dtype.kind == "f" and not np.array_equal(ours, theirs):  # a mask may hold infinities
                mean.tensors[name] = np.asarray(ours + (theirs - ours) * (weight / self._weight), ours.dtype)
        return True

    def file(self) -> bytes:
        assert self._mean
        return dump_model(self._mean)


def _form(model: ModelFile) -> object:
    return model.classes, model.recipe, {name: array.shape for name, array in model.tensors.items()}
