"""The layers for windows of rows, regression and anomalies. Model files need them to stay as they are."""

from __future__ import annotations

import math

import torch
from torch import nn

ROW_WIDTH = 48


class AlongTime(nn.Module):
    """Convolves a window's rows, and gives their mean and maximum beside the last row's own features."""

    width = 4 * ROW_WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv1d(ROW_WIDTH, ROW_WIDTH, 3, padding=1), nn.ReLU()),
            *(nn.Conv1d(ROW_WIDTH, ROW_WIDTH, 3, padding=2, dilation=2), nn.ReLU()),
        )

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        found = self.layers(rows.transpose(1, 2))
        return torch.cat([rows[:, -1], found[:, :, -1], found.mean(2), found.max(2)[0]], 1)


class Unscale(nn.Module):
    """Puts a regression's output in the target's own units."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, mean: float, std: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor([mean], dtype=torch.float32))
        self.register_buffer("std", torch.tensor([std], dtype=torch.float32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, 0] * self.std + self.mean


class Autoencoder(nn.Module):
    """Gives each input's mean squared error after a bottleneck, which only usual inputs pass unharmed."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        size, code = math.prod(shape), min(max(shape[-1] * (2 if len(shape) > 1 else 1) // 3, 1), 32)
        first = [nn.Linear(shape[-1], ROW_WIDTH), nn.ReLU(), *([AlongTime()] if len(shape) > 1 else [])]
        self.encoder = nn.Sequential(
            *first, nn.Linear(AlongTime.width if len(shape) > 1 else ROW_WIDTH, code)
        )
        # Bounded, so that it cannot follow a reading out of the usual range.
        self.decoder = nn.Sequential(nn.Linear(code, 64), nn.Tanh(), nn.Linear(64, size))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gap: torch.Tensor = self.decoder(self.encoder(x)) - x.flatten(1)
        return (gap * gap).mean(1)
