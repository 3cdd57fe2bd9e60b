"""A copy of everything that training changes."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import numpy as np

from gossipfl.weights.layout import Layout, Role
from gossipfl.weights.tensor_bytes import Tensors


@dataclass(frozen=True)
class OptimizerState:
    outline: str = ""  # JSON that refers to `tensors` by name; empty when there is no state
    tensors: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    tensors: Tensors
    optimizer: OptimizerState = field(default_factory=OptimizerState)


def start_id(layout: Layout, tensors: Tensors) -> str:
    """Names a model's first weights. Models may be averaged only if they grew from the same ones."""
    digest = hashlib.sha256()
    for spec in layout.tensors:
        if spec.role is not Role.UNMIXED:
            digest.update(np.ascontiguousarray(tensors[spec.name], np.float32).reshape(-1).data)
    return digest.hexdigest()[:16]
