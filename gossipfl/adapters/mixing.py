"""What exchanges and the learning rule do with a model, whichever process holds it."""

from __future__ import annotations

from typing import Generic, Sequence, TypeVar

import numpy as np

from gossipfl.adapters.portable.model import Model
from gossipfl.weights.low_rank import Bases, Factoring, Projection
from gossipfl.weights.packing import Packing
from gossipfl.weights.pull import Pull
from gossipfl.weights.tensor_bytes import Array, Tensors

M = TypeVar("M", bound=Model)


class MixingAdapter(Generic[M]):
    """That part of an `Adapter`, for a portable `Model`."""

    def __init__(self, model: M) -> None:
        self._model = model
        self.batch_norms: Sequence[tuple[str, str, float]] = model.batch_norms
        self.has_moments = model.has_moments

    def read_into(self, packing: Packing, flat: Array) -> None:
        slots = {slot.spec.name: slot for slot in packing.slots}
        with np.errstate(over="ignore"):  # an overflow becomes infinity, which the guard then reports
            for name, array in self._model.arrays().items():
                if name in slots:
                    slots[name].view(flat)[...] = array

    def frozen(self) -> Sequence[str]:
        return self._model.frozen()

    def project(self, factoring: Factoring, bases: Bases) -> Projection:
        return Projection(*self._model.project(bases.left, bases.right, factoring.whole))

    def second_moments(self, factoring: Factoring) -> Tensors:
        vectors = [spec.name for spec in factoring.vectors]
        return dict(self._model.second_moments(list(factoring.matrices), vectors))

    def apply(self, pull: Pull) -> None:
        self._model.pull({**pull.weights, **pull.buffers}, pull.left, pull.right, pull.share)

    def apply_to_moments(self, pull: Pull) -> None:
        self._model.pull_moments(pull.weights, pull.left, pull.right, pull.share)

    def extrapolate(self, part: float) -> None:
        self._model.extrapolate(part)

    def end_extrapolation(self) -> None:
        self._model.end_extrapolation()

    def update_average(self, part: float) -> None:
        self._model.update_average(part)

    def end_average(self, load: bool) -> None:
        self._model.end_average(load)

    def wait_for_device(self) -> None:
        self._model.wait_for_device()

    def learning_rate(self) -> float:
        return self._model.learning_rate()

    def hold_statistics(self) -> bool:
        return self._model.hold_statistics()

    def release_statistics(self) -> None:
        self._model.release_statistics()
