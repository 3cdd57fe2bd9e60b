"""A model of any framework, seen as named tensors."""

from typing import Any, Dict, Iterable, Iterator, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from gossipfl.errors import UsageError

Array = Any  # a NumPy array
Arrays = Mapping[str, Array]
Products = Tuple[Dict[str, Array], Dict[str, Array], Dict[str, Array]]

# A tensor's role: trained and averaged, a running statistic, or moved only with the whole model.
WEIGHT, BUFFER, UNMIXED = "weight", "buffer", "unmixed"


class BatchNormLayer(NamedTuple):
    """The names of a layer's running statistics, and what it adds to the variance."""

    mean: str
    variance: str
    epsilon: float


class Model:
    """Reads and changes a live model in place. The defaults suit one with no optimizer and no BatchNorm."""

    shapes: Dict[str, Tuple[int, ...]]  # as they were at the start, sorted by name
    roles: Dict[str, str]
    skipped: Sequence[str] = ()  # entries of a state dict that are not dense tensors
    batch_norms: Sequence[BatchNormLayer] = ()
    on_cpu = False  # False also where it is not known
    has_moments = False  # its optimizer is Adam, or one like it
    _anchor: Optional[Dict[str, Any]] = None  # of `extrapolate`

    def arrays(self) -> Mapping[str, Array]:
        """Every tensor. The arrays may share the model's memory, so they are good until its next step."""
        raise NotImplementedError

    def load(self, arrays: Mapping[str, Array]) -> None:
        """Overwrites every tensor, keeping its type and device."""
        raise NotImplementedError

    def apply(self, pull: Iterable[Tuple[str, Any]], share: float) -> None:
        """Adds its entry to each weight, and moves each buffer by `share` towards its entry.

        Adding could make a variance negative, if it has shrunk since the exchange began.
        """
        raise NotImplementedError

    def frozen(self) -> Sequence[str]:
        """The weights that are known not to be trained at present."""
        return ()

    def project(self, left: Arrays, right: Arrays, whole: Sequence[str]) -> Products:
        """`right @ X.T` and `left @ X` for each matrix X that they name, and copies of the `whole` ones."""
        live = self.arrays()
        matrices = {name: live[name].reshape(len(live[name]), -1) for name in left}
        with np.errstate(all="ignore"):  # the node's guards report a model that has diverged
            return (
                {name: right[name] @ matrix.T for name, matrix in matrices.items()},
                {name: left[name] @ matrix for name, matrix in matrices.items()},
                {name: live[name].copy() for name in whole},
            )

    def pull(self, entries: Arrays, left: Arrays, right: Arrays, share: float) -> None:
        """As `apply`. It also adds `left.T @ right` to each matrix that they name."""

        def changes() -> Iterator[Tuple[str, Array]]:
            for name in (*entries, *left):
                change = entries[name] if name in entries else left[name].T @ right[name]
                change = change.reshape(self.shapes[name])
                if self._anchor and name in self._anchor:
                    self._anchor[name] += change
                yield name, change

        self.apply(changes(), share)

    def extrapolate(self, part: float) -> None:
        """Adds again a `part` of how the weights have moved since the last call, pulls aside."""
        live, before = self.arrays(), self._anchor
        names = [name for name, role in self.roles.items() if role == WEIGHT]
        now = self._anchor = {name: np.array(live[name]) for name in names}
        if before:
            with np.errstate(all="ignore"):
                self.apply(((name, part * (now[name] - before[name])) for name in names), 0)

    def end_extrapolation(self) -> None:
        self._anchor = None

    def update_average(self, part: float) -> None:
        """Moves a running average of the weights a `part` of the way to where they are now."""

    def end_average(self, load: bool) -> None:
        """Frees that average, and with `load` first puts it in the weights' place."""

    def second_moments(self, matrices: Sequence[str], vectors: Sequence[str]) -> Arrays:
        """Adam's, without their bias, if they exist. Of a matrix, its row means and then its column means."""
        return {}

    def pull_moments(self, entries: Arrays, left: Arrays, right: Arrays, share: float) -> None:
        """As `pull`, for the second moments. None loses more than `share` of itself."""

    def wait_for_device(self) -> None:
        """Returns when the model's GPU has done the work that is queued for it."""

    def learning_rate(self) -> float:
        return 0.0

    def optimizer_view(self) -> Tuple[str, Mapping[str, Array]]:
        """The optimizer's state: a JSON outline, and the arrays that it names."""
        return "", {}

    def load_optimizer(self, outline: str, arrays: Mapping[str, Array]) -> None:
        """Raises ValueError, and changes nothing, if the state does not fit. An empty outline is ignored."""
        if outline:
            raise ValueError("this node has no optimizer")

    def hold_statistics(self) -> bool:
        """Puts BatchNorm layers in evaluation mode. Returns whether any was not."""
        return False

    def release_statistics(self) -> None:
        """Undoes `hold_statistics`."""


def missing_tensor(name: str) -> UsageError:
    return UsageError(
        f'"{name}" was in the model at the start and is gone. '
        "Prune, fuse or wrap layers before joining, or after leaving."
    )


def changed_shape(name: str, first: Sequence[int], now: Sequence[int]) -> UsageError:
    return UsageError(
        f'"{name}" had the shape {list(first)} at the start and now has {list(now)}. '
        "Give it its final shape before joining, or keep it out of the model's state."
    )
