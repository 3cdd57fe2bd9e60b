"""Where each mixed tensor lies in one flat float32 vector.

The vector has three regions, each a whole number of blocks:

    [ large weights, each padded to whole blocks | small weights | buffers ]

Only the first is quantised, and none of its blocks spans two tensors.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable

import numpy as np

from gossipfl.weights.layout import Layout, Role, TensorSpec
from gossipfl.weights.tensor_bytes import Array, Tensors

BLOCK = 256  # values that share one scale
PART_BLOCKS = 1024  # blocks coded and sent as one message: 1 MiB of float32, which stays in the CPU's cache


@dataclass(frozen=True)
class Slot:
    """One tensor's place in the vector."""

    spec: TensorSpec
    start: int

    def view(self, flat: Array) -> Array:
        return flat[self.start : self.start + self.spec.size].reshape(self.spec.shape)


@dataclass(frozen=True)
class Part:
    """Consecutive blocks of the vector."""

    first: int
    blocks: int
    large: int  # how many of them, from the first, hold large weights
    weights: int  # how many hold weights of any size

    def view(self, flat: Array) -> Array:
        return flat[self.first * BLOCK : (self.first + self.blocks) * BLOCK].reshape(-1, BLOCK)


class Packing:
    """The slots and parts of one layout."""

    def __init__(self, layout: Layout) -> None:
        self.slots: list[Slot] = []
        self.size = 0
        weights = [spec for spec in layout.tensors if spec.role is Role.WEIGHT]
        for spec in weights:
            if spec.size >= BLOCK:
                self._append([spec])
        large_end = self.size // BLOCK
        self._append(spec for spec in weights if spec.size < BLOCK)
        self.weights_size = self.size
        weights_end = self.size // BLOCK
        self._append(spec for spec in layout.tensors if spec.role is Role.BUFFER)
        end = self.size // BLOCK

        self.parts: list[Part] = []
        for first in range(0, end, PART_BLOCKS):
            blocks = min(PART_BLOCKS, end - first)
            large, weight = (min(max(edge - first, 0), blocks) for edge in (large_end, weights_end))
            self.parts.append(Part(first, blocks, large, weight))

    def zeros(self) -> Array:
        return np.zeros(self.size, np.float32)

    def views(self, flat: Array, role: Role) -> Tensors:
        return {slot.spec.name: slot.view(flat) for slot in self.slots if slot.spec.role is role}

    def _append(self, specs: Iterable[TensorSpec]) -> None:
        for spec in specs:
            self.slots.append(Slot(spec, self.size))
            self.size += spec.size
        self.size += -self.size % BLOCK
