"""The adapter of a dict of NumPy arrays."""

from __future__ import annotations

from typing import Mapping

from gossipfl.adapters.local import LocalAdapter
from gossipfl.adapters.portable.arrays import ArraysModel
from gossipfl.adapters.portable.sharing import SHARE_ALL, Sharing, divide_arrays
from gossipfl.weights.tensor_bytes import Array


class ArraysAdapter(LocalAdapter[ArraysModel]):
    """An `Adapter` that needs no torch."""

    def __init__(self, arrays: Mapping[str, Array], sharing: Sharing = SHARE_ALL) -> None:
        super().__init__(*divide_arrays(arrays, sharing))
