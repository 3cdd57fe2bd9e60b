"""A model's BatchNorm layers, and holding their statistics."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from gossipfl.weights.tensor_bytes import Array


class BatchNorms:
    def __init__(self, model: torch.nn.Module, names: Mapping[str, str]) -> None:
        """`names` maps the model's state dict keys to the names of its mixed buffers."""
        self._held: set[torch.nn.Module] = set()
        self._layers: list[tuple[Any, str, str]] = []
        modules = dict(model.named_modules())
        self._parents = {layer: modules[path.rpartition(".")[0]] for path, layer in modules.items()}
        for path, layer in modules.items():
            mean, variance = (names.get(f"{path}.running_{key}".lstrip(".")) for key in ("mean", "var"))
            if isinstance(layer, _BatchNorm) and mean and variance:
                self._layers.append((layer, mean, variance))

    def gaps(self, theirs: Mapping[str, torch.Tensor]) -> Array:
        """For each channel, a peer's mean less ours, in standard deviations."""
        gaps = [torch.zeros(0, dtype=torch.float32, device="cpu")]
        for layer, mean, variance in self._layers:
            spread = (layer.running_var.float().cpu() + theirs[variance]) / 2 + layer.eps
            gaps.append((theirs[mean] - layer.running_mean.float().cpu()) / spread.sqrt())
        return torch.cat(gaps).numpy()

    def hold(self) -> bool:
        """Cheap enough for every step, as a loop may call `model.train()`. True if any was free."""
        free = [layer for layer, _, _ in self._layers if layer.training]
        for layer in free:
            layer.training = False
            self._held.add(layer)
        return bool(free)

    def release(self) -> None:
        while self._held:
            layer = self._held.pop()
            layer.training = self._parents[layer] is layer or self._parents[layer].training
