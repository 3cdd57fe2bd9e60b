"""The trainer's model as a portable `Model` in the sidecar, for mixing."""

from __future__ import annotations

import math
from typing import Any, Iterable, Sequence

from gossipfl.adapters.portable.model import Arrays, BatchNormLayer, Model, Products
from gossipfl.errors import UsageError
from gossipfl.sidecar.connection import TrainerConnection, TrainerGoneError
from gossipfl.sidecar.messages import StateHeader
from gossipfl.sidecar.wire import prefixed
from gossipfl.weights.layout import Layout, Role, TensorSpec
from gossipfl.weights.tensor_bytes import Tensors, under

_TOLERATED_RESETS = 2  # a loop that evaluates now and then undoes the BatchNorm hold for a step or two


class DenseProxy(Model):
    """For a client of the first release, which reads and adds whole tensors. The products are made here."""

    def __init__(self, connection: TrainerConnection) -> None:
        model = connection.hello.model
        self._connection = connection
        self._mixed = [spec for spec in model.tensors if spec.role is not Role.UNMIXED]
        self.shapes = {spec.name: spec.shape for spec in self._mixed}
        self.roles = {spec.name: spec.role.value for spec in self._mixed}
        buffers = {spec.name for spec in self._mixed if spec.role is Role.BUFFER}
        self.batch_norms = [
            BatchNormLayer(*each) for each in model.batch_norms if buffers.issuperset(each[:2])
        ]
        self.has_moments = model.has_moments
        self._read_timeout: float | None = None  # for the trainer's next step
        self._holding = False

    def set_read_timeout(self, seconds: float | None) -> None:
        self._read_timeout = seconds

    def read(self, what: str, arrays: Tensors | None = None, **fields: Any) -> tuple[StateHeader, Tensors]:
        return self._connection.read(what, self._read_timeout, arrays, **fields)

    def checked(self, arrays: Tensors, specs: Sequence[TensorSpec], prefix: str = "model/") -> Tensors:
        tensors = under(prefix, arrays)
        if not Layout(tuple(specs)).fits(tensors):
            error = UsageError("The model's tensors are no longer those that it joined with.")
            self._connection.refuse(error)
            raise TrainerGoneError("It is cut off, as its tensors are not those that it joined with.")
        return tensors

    def arrays(self) -> Arrays:
        return self.checked(self.read("mixed")[1], self._mixed)

    def apply(self, pull: Iterable[tuple[str, Any]], share: float) -> None:
        self._connection.send("pull", dict(pull), share=float(share))

    def learning_rate(self) -> float:
        rate = self._connection.report.rate
        return rate if 0 < rate < math.inf else 0.0

    def hold_statistics(self) -> bool:
        if not self._holding:
            self._holding = True
            self._connection.send("hold")
        return self._connection.report.resets > _TOLERATED_RESETS

    def release_statistics(self) -> None:
        self._holding = False
        self._connection.send("release")


class ProductsProxy(DenseProxy):
    """For a client that multiplies on its model's own device, so that only thin matrices cross the socket."""

    _frozen: Sequence[str] = ()  # at the last read

    def read(self, what: str, arrays: Tensors | None = None, **fields: Any) -> tuple[StateHeader, Tensors]:
        header, found = super().read(what, arrays, **fields)
        self._frozen = header.frozen
        return header, found

    def frozen(self) -> Sequence[str]:
        return self._frozen

    def project(self, left: Arrays, right: Arrays, whole: Sequence[str]) -> Products:
        _, found = self.read("products", prefixed(left=left, right=right), whole=whole)
        by_right = [TensorSpec(name, (len(right[name]), left[name].shape[1]), Role.WEIGHT) for name in left]
        by_left = [TensorSpec(name, (len(left[name]), right[name].shape[1]), Role.WEIGHT) for name in left]
        return (
            self.checked(found, by_right, "by_right/"),
            self.checked(found, by_left, "by_left/"),
            self.checked(found, [TensorSpec(name, self.shapes[name], Role.WEIGHT) for name in whole]),
        )

    def second_moments(self, matrices: Sequence[str], vectors: Sequence[str]) -> Arrays:
        _, found = self.read("moments", matrices=matrices, vectors=vectors)
        sizes = {name: math.prod(self.shapes[name]) for name in vectors}
        sizes.update({name: self.shapes[name][0] + math.prod(self.shapes[name][1:]) for name in matrices})
        return {name: means for name, means in found.items() if means.shape == (sizes.get(name),)}

    def pull(self, entries: Arrays, left: Arrays, right: Arrays, share: float) -> None:
        self._connection.send("mix", prefixed(entries=entries, left=left, right=right), share=float(share))

    def pull_moments(self, entries: Arrays, left: Arrays, right: Arrays, share: float) -> None:
        self._connection.send(
            "mix_moments", prefixed(entries=entries, left=left, right=right), share=float(share)
        )

    def extrapolate(self, part: float) -> None:
        self._connection.send("extrapolate", part=float(part))

    def end_extrapolation(self) -> None:
        self._connection.send("end_extrapolation")

    def update_average(self, part: float) -> None:
        self._connection.send("update_average", part=float(part))

    def end_average(self, load: bool) -> None:
        self._connection.send("end_average", load=load)
