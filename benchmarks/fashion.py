"""Fashion-MNIST in memory, so that no benchmark times a data loader."""

from __future__ import annotations

import gzip
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

import numpy as np
import torch
from torch import nn

DEFAULT_FOLDER = "/usr/share/datasets/fashion-mnist"  # Debian's dataset-fashion-mnist
TRAINING_SAMPLES = 60_000
SIDE = 28
PIXEL_MEAN, PIXEL_SPREAD = 0.286, 0.353
IMAGES_HEADER_BYTES, LABELS_HEADER_BYTES = 16, 8
SCORING_BATCH = 250


@dataclass(frozen=True)
class Samples:
    images: torch.Tensor  # N x 1 x 28 x 28, standardised
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)


def load(folder: str | Path, part: str) -> Samples:
    """`part` is "train" or "t10k", as the gzipped IDX files are named."""
    pixels = _read(Path(folder) / f"{part}-images-idx3-ubyte.gz", IMAGES_HEADER_BYTES)
    labels = _read(Path(folder) / f"{part}-labels-idx1-ubyte.gz", LABELS_HEADER_BYTES)
    images = pixels.reshape(-1, 1, SIDE, SIDE).float().div_(255).sub_(PIXEL_MEAN).div_(PIXEL_SPREAD)
    return Samples(images, labels.long())


def batches(
    samples: Samples, size: int, seed: int, part: int = 0, parts: int = 1
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Full batches without end, shuffled anew for each pass. With one seed, the parts share each pass."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        order = torch.randperm(len(samples), generator=generator)[part::parts]
        for batch in order[: len(order) // size * size].split(size):
            yield samples.images[batch], samples.labels[batch]


@torch.no_grad()
def accuracy(model: nn.Module, samples: Samples) -> float:
    """From 0 to 1."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    guesses = torch.cat([model(images).argmax(1) for images in samples.images.split(SCORING_BATCH)])
    for module, mode in modes:
        module.training = mode
    return int((guesses == samples.labels).sum()) / len(samples)


def _read(path: Path, header_bytes: int) -> torch.Tensor:
    return torch.from_numpy(
        np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes).copy()
    )
