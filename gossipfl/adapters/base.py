"""What a node needs from a model. Every method is called in the trainer's thread."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, Protocol, Sequence

from gossipfl.learning.rule import Model
from gossipfl.weights.layout import TensorSpec, listing
from gossipfl.weights.low_rank import Bases, Factoring, Projection
from gossipfl.weights.packing import Packing
from gossipfl.weights.snapshot import Copier, LiveView, OutlinedState
from gossipfl.weights.tensor_bytes import Array, Tensors


class Adapter(Model, Protocol):
    """A live model as named tensors, whatever its framework and whichever process holds it."""

    specs: tuple[TensorSpec, ...]  # sorted by name
    base_hashes: tuple[tuple[str, str], ...]  # of the frozen tensors that are left out, by name
    notes: list[str]  # what cannot be shared or saved, for the user
    on_cpu: bool  # a torch model that has no tensor on a GPU when it joins
    has_moments: bool  # its optimizer is Adam, or one like it

    def wait_for_device(self) -> None:
        """Returns when the model's GPU has done the work that is queued for it."""

    def read_into(self, packing: Packing, flat: Array) -> None:
        """Copies the mixed tensors into their slots."""

    def frozen(self) -> Sequence[str]:
        """The weights that are known not to be trained at present."""

    def project(self, factoring: Factoring, bases: Bases) -> Projection:
        """Works on the model's own device."""

    def second_moments(self, factoring: Factoring) -> Tensors:
        """What `moments.encode` takes."""

    def tensors(self) -> Tensors:
        """A copy of every tensor. Floats narrower than float32 are widened to it."""

    def view(self) -> LiveView:
        """Good until the next training step."""

    def gpu_copier(self) -> Copier:
        """Keeps snapshots on the model's GPU. Raises UsageError if it is not on one."""

    def load(self, tensors: Mapping[str, Array]) -> None:
        """Overwrites every tensor in place, keeping its type and device."""

    def optimizer_state(self) -> OutlinedState:
        """A copy of the optimizer's state."""

    def load_optimizer(self, state: OutlinedState) -> None:
        """Raises ValueError if the state belongs to another kind of optimizer."""

    def local_state(self) -> OutlinedState:
        """A copy of the private tensors, and of the objects of `state=`."""

    def load_local(self, state: OutlinedState) -> None:
        """Raises UsageError if it does not fit. With no outline, it loads only the private tensors."""

    def after_version(self, peft_folder: Path) -> str:
        """Writes a peft model's folder, and returns any warning. Raises UsageError for a changed base."""


def skipped_notes(skipped: Sequence[str]) -> list[str]:
    return [f"Not dense tensors, so neither shared nor saved: {listing(skipped)}."] if skipped else []
