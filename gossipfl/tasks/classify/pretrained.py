"""timm's classifiers, with their own preprocessing. The tensors keep timm's names."""

from __future__ import annotations

import logging
import warnings
from typing import Any

import torch
from torch import nn

from gossipfl.data.names import quoted
from gossipfl.data.recipe import TIMM, Recipe
from gossipfl.errors import GossipError, UsageError
from gossipfl.options.resolving import suggestion


class NoWeightsError(GossipError):
    """The pretrained weights are not in the cache, and cannot be downloaded."""


def full_name(name: str) -> str:
    """With its tag, so that releases of timm with other defaults agree. Raises UsageError."""
    timm, short = _timm(name), name.rpartition("/")[2]
    known = timm.list_pretrained()
    if short not in known and not (timm.is_model(short) and "." not in short and _config(short).has_weights):
        raise UsageError(f"timm has no pretrained model {quoted(short)}.{suggestion(short, known)}")
    tag = _config(short).tag
    return f"{TIMM}{short.partition('.')[0]}{f'.{tag}' if tag else ''}"


def preprocessing(name: str) -> dict[str, Any]:
    """The fields of a recipe."""
    config = _config(name)
    crop = config.crop_pct if config.crop_mode == "center" else 0.0
    return {"imgsz": config.input_size[-1], "crop": float(crop), "bicubic": config.interpolation == "bicubic"}


def head_names(name: str) -> tuple[str, ...]:
    """The layers that give the classes. A distilled model has two."""
    heads = _config(name).classifier
    return (heads,) if isinstance(heads, str) else tuple(heads)


def build(recipe: Recipe, n_classes: int, *, pretrained: bool) -> nn.Module:
    name, config = full_name(recipe.model)[len(TIMM) :], _config(recipe.model)
    size = (
        {"img_size": recipe.imgsz}
        if config.fixed_input_size and recipe.imgsz != config.input_size[-1]
        else {}
    )
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # or each retry prints its error
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model: nn.Module = _timm(name).create_model(name, num_classes=n_classes, **size)
            with torch.no_grad():
                model.eval()(torch.zeros(1, *recipe.input_shape))
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            raise UsageError(
                f"{name} cannot take --imgsz {recipe.imgsz} ({quoted(str(error))}). Leave it out."
            ) from None
        try:
            if pretrained:
                model = _timm(name).create_model(name, pretrained=True, num_classes=n_classes, **size)
        except Exception as error:  # the hub's client and its HTTP library have many types
            raise NoWeightsError(
                f"The weights of {name} cannot be downloaded ({type(error).__name__})."
            ) from None
    for key, values in (("input_mean", config.mean), ("input_std", config.std)):
        model.register_buffer(key, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1), persistent=False)
    model.register_forward_pre_hook(_normalise)
    return model.train()


def _normalise(model: Any, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
    return ((inputs[0] - model.input_mean) / model.input_std,)


def _config(name: str) -> Any:
    return _timm(name).models.get_pretrained_cfg(name.rpartition("/")[2])


def _timm(name: str) -> Any:
    try:
        import timm
    except Exception as error:  # a torchvision built for another torch fails with RuntimeError and more
        missing = isinstance(error, ModuleNotFoundError)
        cure = (
            "In a clone of gossipfl, run: pip install '.[timm]'"
            if missing
            else "Check that torchvision matches torch."
        )
        raise UsageError(
            f"{quoted(name)} needs timm, which cannot be imported ({quoted(str(error))}). {cure}"
        ) from None
    return timm
