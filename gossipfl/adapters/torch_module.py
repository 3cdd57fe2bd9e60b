"""The adapter of a torch.nn.Module."""

from __future__ import annotations

from functools import partial
from typing import Any, Mapping, Sequence, cast

import numpy as np
import torch

from gossipfl.adapters.local import LocalAdapter
from gossipfl.adapters.portable.sharing import SHARE_ALL, Sharing, divide_torch
from gossipfl.adapters.portable.torch_arrays import (
    BUCKET_VALUES,
    ArrayViews,
    from_array,
    moved,
)
from gossipfl.adapters.portable.torch_module import TorchModel
from gossipfl.weights import guards
from gossipfl.weights.snapshot import Copier, LiveView
from gossipfl.weights.tensor_bytes import Array


class TorchAdapter(LocalAdapter[TorchModel]):
    """An `Adapter` that checks and keeps snapshots on the module's own device."""

    def __init__(self, model: torch.nn.Module, optimizer: Any, sharing: Sharing = SHARE_ALL) -> None:
        super().__init__(*divide_torch(model, optimizer, sharing))

    def view(self) -> LiveView:
        return TorchView(self._model.arrays(), *self._model.optimizer_view(), *self._unshared.local_view())

    def gpu_copier(self) -> Copier:
        gpus = [tensor.device for tensor in self._model.live().values() if tensor.device.type != "cpu"]
        return partial(copied_to, device=gpus[0]) if gpus else super().gpu_copier()


class TorchView(LiveView):
    """Checks and measures tensors where they are, so that a snapshot fetches each only once."""

    def joint_peak(self, tensors: Mapping[str, Array], names: Sequence[str]) -> float:
        live = cast(ArrayViews, tensors).tensors
        on_cpu = []
        on_gpus: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for name in names:
            if live[name].device.type == "cpu":
                on_cpu.append(name)
            elif live[name].numel():
                on_gpus.setdefault((live[name].device, live[name].dtype), []).append(live[name].detach())
        return guards.peak(np.array([guards.joint_peak(tensors, on_cpu), *map(_peak, on_gpus.values())]))

    def optimizer_bytes(self) -> int:
        state = cast(ArrayViews, self.optimizer).tensors.values()
        return sum(each.numel() * max(each.element_size(), 4 * each.is_floating_point()) for each in state)


def _peak(tensors: Sequence[torch.Tensor]) -> float:
    """Of tensors of one type on one device. It waits for that once, and launches few kernels."""
    peaks, bucket, size = [], [], 0
    for count, tensor in enumerate(tensors, 1):
        bucket.append(tensor.reshape(-1))
        size += tensor.numel()
        if size >= BUCKET_VALUES or count == len(tensors):
            peaks.append(torch.cat(bucket).float().abs_().max())
            bucket, size = [], 0
    return float(torch.stack(peaks).max())


def copied_to(tensors: Mapping[str, Array], room: Mapping[str, Array], device: torch.device) -> ArrayViews:
    """Copies on `device`, in the memory of earlier copies where they fit, so that its use stays flat."""
    old = room.tensors if isinstance(room, ArrayViews) else {}
    if not isinstance(tensors, ArrayViews):
        tensors = ArrayViews({name: from_array(array) for name, array in tensors.items()})
    copies = {}
    with torch.inference_mode(False):  # or they could never be written to outside it
        for name, live in moved((name, tensor, device) for name, tensor in tensors.tensors.items()):
            copy = old.get(name)
            if copy is None or (copy.shape, copy.dtype) != (live.shape, live.dtype):
                copy = torch.empty(live.shape, dtype=live.dtype, device=device)
            copies[name] = copy.copy_(live.detach())
    return ArrayViews(copies)
