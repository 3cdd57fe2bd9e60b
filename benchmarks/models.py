"""One CNN for Fashion-MNIST in three sizes, which differ only in the width of the dense layer.

It has strides in place of pooling, which on a CPU would take most of the time.
"""

from __future__ import annotations

import torch
from torch import nn

# Named by their number of weights.
DENSE_WIDTHS = {"50k": 32, "2M": 1280, "11M": 7096}


def make_model(size: str, seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    width = DENSE_WIDTHS[size]
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, width),
        nn.ReLU(),
        nn.Linear(width, 10),
    )
