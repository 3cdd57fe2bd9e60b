"""Choosing the adapter for a model."""

from __future__ import annotations

from typing import Any

from gossipfl.adapters.arrays import ArraysAdapter
from gossipfl.adapters.base import Adapter
from gossipfl.adapters.portable.sharing import SHARE_ALL, Sharing, check_model_kind
from gossipfl.adapters.portable.torch_arrays import is_torch_module


def adapt(model: Any, optimizer: Any, sharing: Sharing = SHARE_ALL) -> Adapter:
    check_model_kind(model, optimizer, "a torch.nn.Module or a dict of NumPy arrays")
    if is_torch_module(model):
        from gossipfl.adapters.torch_module import TorchAdapter

        return TorchAdapter(model, optimizer, sharing)
    return ArraysAdapter(model, sharing)
