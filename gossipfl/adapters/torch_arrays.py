"""torch tensors as NumPy arrays, and back."""

from __future__ import annotations

from typing import Iterator, Mapping

import numpy as np
import torch

from gossipfl.weights.tensor_bytes import Array

# Memory that NumPy has seen can never be resized again, and some layers resize their small buffers.
_SHARED_FROM = 2**16


class ArrayViews(Mapping[str, Array]):
    """Shares a large tensor's memory where it can. Of the others, only the one in use is copied."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Array:
        tensor = self._tensors[name]
        narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
        dtype = torch.float32 if narrow else tensor.dtype
        return tensor.detach().to("cpu", dtype, copy=tensor.numel() < _SHARED_FROM).numpy()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def from_array(array: Array) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements="W"))
