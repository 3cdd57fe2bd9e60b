"""Random changes that leave a photo's class alone, made to a whole batch on its own device."""

from __future__ import annotations

import torch
from torch.nn import functional

from gossipfl.tasks.devices import to_device

_LEAST_SIDE = 0.7  # of a crop, as a share of the image's
_LIGHT = 0.25  # the most that brightness and contrast change. Hue stays, as a colour may be the class.


def augmented(images: torch.Tensor) -> torch.Tensor:
    """Crops, mirrors and dims images whose values are from 0 to 1."""
    draws = to_device(torch.rand(len(images), 6) * 2 - 1, images.device)
    sides = 1 - (1 - _LEAST_SIDE) * draws[:, :2].abs()
    stretch = torch.stack([sides[:, 0].copysign(draws[:, 0]), sides[:, 1]], 1)
    mapping = torch.cat([torch.diag_embed(stretch), ((1 - sides) * draws[:, 2:4])[..., None]], 2)
    grid = functional.affine_grid(mapping, list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    brightness, contrast = (1 + _LIGHT * draws[:, column, None, None, None] for column in (4, 5))
    grey = images.mean((1, 2, 3), keepdim=True)
    return (((images - grey) * contrast + grey) * brightness).clamp_(0, 1)
