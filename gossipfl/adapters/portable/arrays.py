"""A dict of NumPy arrays as a model."""

from typing import Any, Collection, Iterable, Mapping, Optional, Tuple

import numpy as np

from gossipfl.adapters.portable.model import UNMIXED, WEIGHT, Array, Model, changed_shape, missing_tensor
from gossipfl.errors import UsageError


class ArraysModel(Model):
    """Float arrays are weights; the others move only with a whole model."""

    def __init__(self, arrays: Mapping[str, Array], only: Optional[Collection[str]] = None) -> None:
        self._arrays = arrays
        for name, array in arrays.items():
            _check_array(name, array)
        self.shapes = {name: arrays[name].shape for name in sorted(arrays if only is None else only)}
        first_names = {id(arrays[name]): name for name in sorted(self.shapes, reverse=True)}
        weights = {name for name in first_names.values() if arrays[name].dtype.kind == "f"}
        self.roles = {name: WEIGHT if name in weights else UNMIXED for name in self.shapes}

    def live(self, name: str) -> Array:
        """Looked up at each use, so that `model["w"] = model["w"] - step` works as well as `-=`."""
        if name not in self._arrays:
            raise missing_tensor(name)
        array = self._arrays[name]
        shape = array.shape if isinstance(array, np.ndarray) else np.shape(array)  # the first is faster
        if shape != self.shapes[name]:
            raise changed_shape(name, self.shapes[name], shape)
        if isinstance(array, np.generic):  # arithmetic on a 0-dimensional array gives an immutable scalar
            array = self._arrays[name] = np.array(array)  # type: ignore[index]
        return array

    def arrays(self) -> Mapping[str, Array]:
        live = {name: self.live(name) for name in self.shapes}
        # A type given by its name has the native byte order, which is the one that files are read in.
        return {
            name: np.asarray(array, "float32" if array.dtype.name == "float16" else array.dtype.name)
            for name, array in live.items()
        }

    def load(self, arrays: Mapping[str, Array]) -> None:
        for name in self.shapes:
            self.live(name)[...] = arrays[name]

    def apply(self, pull: Iterable[Tuple[str, Any]], share: float) -> None:
        for name, amount in pull:
            array = self.live(name)
            array += amount


def _check_array(name: object, array: object) -> None:
    if not isinstance(name, str):
        raise UsageError(f"The model's keys must be strings, and {name!r} is not.")
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub":
        kind = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
        raise UsageError(
            f'model["{name}"] is {kind}, not a NumPy array of real numbers. '
            "For a torch model, pass the module itself."
        )
    if not array.flags.writeable:
        raise UsageError(f'model["{name}"] is read-only, so it cannot be averaged in place. Pass a copy.')
