"""A task file's image transform, without the augmentation that is only meant for training."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from gossipfl.data.notes import Notes


class UnknownAugmentation(Exception):
    """Names a random step that cannot be left out, as it may do more than augment, such as normalise."""


def without_augmentation(step: Any, image: Any, notes: Notes) -> Any:
    """Applies a transform, but for the steps that draw random numbers. A random crop takes the centre."""
    kind = type(step).__name__
    of_torchvision = type(step).__module__.startswith("torchvision.")
    if isinstance(step, torch.nn.Sequential) or (of_torchvision and kind == "Compose"):
        for each in getattr(step, "transforms", step):
            image = without_augmentation(each, image, notes)
        return image
    before = _random_state()
    # On a copy, since a step may work in place.
    result = step(image.clone() if isinstance(image, torch.Tensor) else image)
    if _random_state() == before:
        return result
    if not of_torchvision or kind == "Lambda":
        raise UnknownAugmentation(getattr(step, "__name__", kind))
    notes.add("Left the training augmentation out; to choose the steps, define `preprocess(path)`", kind)
    if kind not in ("RandomCrop", "RandomResizedCrop"):
        return image
    from torchvision.transforms import functional

    if kind == "RandomResizedCrop":
        image = functional.resize(image, max(step.size), step.interpolation, antialias=True)
    return functional.center_crop(image, list(step.size))


def _random_state() -> tuple[object, ...]:
    numpy_state: Any = np.random.get_state()
    _, words, *position = numpy_state
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), words.tobytes(), position
