"""The adapter of a model in this process, as far as it is the same for every framework."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from gossipfl.adapters.base import skipped_notes
from gossipfl.adapters.mixing import M, MixingAdapter
from gossipfl.adapters.portable.sharing import Unshared
from gossipfl.errors import UsageError
from gossipfl.weights.layout import Role, TensorSpec
from gossipfl.weights.snapshot import Copier, LiveView, OutlinedState, copied
from gossipfl.weights.tensor_bytes import Array, Tensors


class LocalAdapter(MixingAdapter[M]):
    """Puts a portable `Model` in the node's terms."""

    def __init__(self, model: M, unshared: Unshared) -> None:
        super().__init__(model)
        self._unshared = unshared
        self.base_hashes = tuple(unshared.base_hashes)
        self.specs = tuple(
            TensorSpec(name, shape, Role(model.roles[name])) for name, shape in model.shapes.items()
        )
        self.notes = skipped_notes(model.skipped)
        self.on_cpu = model.on_cpu

    def tensors(self) -> Tensors:
        return copied(self._model.arrays())

    def view(self) -> LiveView:
        return LiveView(self._model.arrays(), *self._model.optimizer_view(), *self._unshared.local_view())

    def gpu_copier(self) -> Copier:
        raise UsageError("--snapshots-on gpu needs a model that is on a GPU. Choose ram or disk.")

    def load(self, tensors: Mapping[str, Array]) -> None:
        self._unshared.load_shared(self._model, tensors)

    def optimizer_state(self) -> OutlinedState:
        outline, arrays = self._model.optimizer_view()
        return OutlinedState(outline, copied(arrays))

    def load_optimizer(self, state: OutlinedState) -> None:
        self._model.load_optimizer(state.outline, state.tensors)

    def local_state(self) -> OutlinedState:
        outline, arrays = self._unshared.local_view()
        return OutlinedState(outline, copied(arrays))

    def load_local(self, state: OutlinedState) -> None:
        self._unshared.load_local(state.outline, state.tensors)

    def after_version(self, peft_folder: Path) -> str:
        return self._unshared.after_version(str(peft_folder))
