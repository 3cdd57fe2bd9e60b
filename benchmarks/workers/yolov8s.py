"""The shapes of YOLOv8s's tensors for 80 classes: 11.2 M weights, and BatchNorm's statistics."""

from __future__ import annotations

from typing import Iterator, Tuple

Convolution = Tuple[int, int, int]  # outputs, inputs and the kernel's side


def shapes() -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    for index, (outputs, inputs, side) in enumerate(_normalised()):
        found[f"conv{index}_weight"] = (outputs, inputs, side, side)
        found.update(
            {f"norm{index}_{part}": (outputs,) for part in ("weight", "bias", "running_mean", "running_var")}
        )
    for index, (outputs, inputs) in enumerate([(64, 64), (80, 128)] * 3):
        found.update({f"head{index}_weight": (outputs, inputs, 1, 1), f"head{index}_bias": (outputs,)})
    return found


def _normalised() -> Iterator[Convolution]:
    yield 32, 3, 3
    for width, depth in ((64, 1), (128, 2), (256, 2), (512, 1)):
        yield width, width // 2, 3
        yield from _c2f(width, width, depth)
    yield from ((256, 512, 1), (512, 1024, 1), (128, 128, 3), (256, 256, 3))
    for width, inputs in ((256, 768), (128, 384), (256, 384), (512, 768)):
        yield from _c2f(width, inputs, 1)
    for inputs in (128, 256, 512):
        yield from ((64, inputs, 3), (64, 64, 3), (128, inputs, 3), (128, 128, 3))


def _c2f(width: int, inputs: int, depth: int) -> list[Convolution]:
    half = width // 2
    return [(width, inputs, 1), (width, (2 + depth) * half, 1), *[(half, half, 3)] * (2 * depth)]
