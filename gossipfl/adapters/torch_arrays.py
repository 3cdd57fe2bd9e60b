"""torch tensors as NumPy arrays, and back."""

from __future__ import annotations

from typing import Iterator, Mapping

import numpy as np
import torch

from gossipfl.weights.tensor_bytes import Array


class ArrayViews(Mapping[str, Array]):
    """Shares the tensors' memory where it can. Otherwise it holds a copy of only the one that is in use."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Array:
        tensor = self._tensors[name]
        narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.detach().to("cpu", torch.float32 if narrow else tensor.dtype).numpy()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def from_array(array: Array) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements="W"))
