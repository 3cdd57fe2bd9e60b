"""The built-in models. A model file stays loadable only while these layers stay exactly as they are."""

from __future__ import annotations

import contextlib
import inspect
import math
import warnings
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch
from torch import nn

from gossipfl.data.names import quoted
from gossipfl.data.recipe import ANOMALY, REGRESS, SMALL_MODELS, TIMM, WINDOW_MODEL, Recipe, Scaling
from gossipfl.errors import UsageError
from gossipfl.protocol.records import MAX_CLASSES
from gossipfl.tasks.classify import pretrained
from gossipfl.tasks.classify.sensors import ROW_WIDTH, AlongTime, Autoencoder, Unscale
from gossipfl.tasks.devices import to_device
from gossipfl.weights.layout import MAX_VALUES
from gossipfl.weights.tensor_bytes import Array, Tensors

_HIDDEN = {"linear": (), "mlp": (128, 64), WINDOW_MODEL: (64,)}
_MAX_FINAL_SIDE = 7  # convolutions are added until the feature map is no wider than this


class Scale(nn.Module):
    """Standardises a table's features. As buffers, the statistics are sent and saved with the weights."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, features: int, scaling: Scaling | None) -> None:
        super().__init__()
        scaling = scaling or Scaling((0.0,) * features, (1.0,) * features)
        self.register_buffer("mean", torch.tensor(scaling.mean[:features], dtype=torch.float32))
        self.register_buffer("std", torch.tensor(scaling.std[:features], dtype=torch.float32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nan_to_num((x - self.mean) / self.std)  # an empty cell becomes the mean


def to_input(x: Array, device: torch.device | str) -> torch.Tensor:
    # Bytes cross to the device before they become floats, which are four times the size.
    batch = to_device(torch.from_numpy(np.require(x, requirements=["C", "W"])), device)
    return batch.float().div_(255) if batch.dtype == torch.uint8 else batch


def load_weights(model: nn.Module, tensors: Tensors, path: Path, *, frozen_base: bool = False) -> None:
    state: Any = model.state_dict()  # for its layers' versions, without which MNASNet refuses to load
    needed = (
        [name for name, each in model.named_parameters() if each.requires_grad]
        if frozen_base
        else list(state)
    )
    for name in needed:
        del state[name]
    state.update({name: torch.tensor(array) for name, array in tensors.items()})
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UsageError(
            f"The weights in {path} do not fit the model: {' '.join(str(error).split()):.300}"
        ) from None


def full_model_name(name: str) -> str:
    """Our own names come first, then torchvision's, and then timm's. Raises UsageError."""
    if name in (*SMALL_MODELS, WINDOW_MODEL):
        return name
    if "." in name or "/" in name:
        return pretrained.full_name(name)
    try:
        _torchvision_builder(name)
    except UsageError as error:
        with contextlib.suppress(UsageError):
            return pretrained.full_name(name)
        raise UsageError(
            f"{error} Pretrained ones have timm's names, such as timm/resnet18.a1_in1k."
        ) from None
    return name


def build_model(recipe: Recipe, n_classes: int, scaling: Scaling | None = None) -> nn.Module:
    """The recipe and the classes may be a peer's or a file's, so sizes are checked before allocating."""
    if n_classes > MAX_CLASSES:
        raise UsageError(f"The model has {n_classes:,} classes, and the limit is {MAX_CLASSES:,}.")
    if recipe.kind == "table":
        return _table_model(recipe, n_classes, scaling)
    if recipe.model.startswith(TIMM):
        return pretrained.build(recipe, n_classes, pretrained=False)
    if recipe.model not in SMALL_MODELS:
        return _torchvision_model(recipe, n_classes)
    if recipe.model in ("cnn", "lenet"):
        layers = (_cnn if recipe.model == "cnn" else _lenet)(recipe.channels, recipe.imgsz, n_classes)
        # Pooling and convolution are much faster on a CPU in this layout. Values and shapes are unchanged.
        model: nn.Module = nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return model
    return nn.Sequential(
        nn.Flatten(), *_dense(math.prod(recipe.input_shape), *_HIDDEN[recipe.model], n_classes)
    )


def _table_model(recipe: Recipe, n_classes: int, scaling: Scaling | None) -> nn.Module:
    layers: list[nn.Module] = [Scale(recipe.features, scaling)]
    if recipe.task == ANOMALY:
        return nn.Sequential(*layers, Autoencoder(recipe.input_shape))
    if recipe.window > 1:
        layers += [nn.Linear(recipe.features, ROW_WIDTH), nn.ReLU(), AlongTime()]
    inputs = AlongTime.width if recipe.window > 1 else recipe.features
    layers += _dense(inputs, *_HIDDEN[recipe.model], 1 if recipe.task == REGRESS else n_classes)
    if recipe.task == REGRESS:
        layers.append(Unscale(scaling.mean[-1], scaling.std[-1]) if scaling else Unscale(0, 1))
    return nn.Sequential(*layers)


def _dense(*widths: int) -> list[nn.Module]:
    size = sum((inputs + 1) * outputs for inputs, outputs in zip(widths, widths[1:]))
    if size > MAX_VALUES:
        raise UsageError(
            f"The model would have {size:,} values, and the limit is {MAX_VALUES:,}. Use a smaller --imgsz."
        )
    layers: list[nn.Module] = []
    for inputs, outputs in zip(widths, widths[1:]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return layers[:-1]


def _cnn(channels: int, side: int, n_classes: int) -> list[nn.Module]:
    # No BatchNorm: its statistics would describe one node's classes, not the fleet's.
    layers: list[nn.Module] = []
    for stage, width in enumerate((16, 32, 64, 64, 64, 64, 64)):
        if stage >= 2 and side <= _MAX_FINAL_SIDE:
            break
        pool = 2 if side > _MAX_FINAL_SIDE else 1
        # Pooling before the ReLU gives the same result for a quarter of the work.
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(pool), nn.ReLU()]
        channels, side = width, side // pool
    return [*layers, nn.Flatten(), *_dense(channels * side * side, 64, n_classes)]


def _lenet(channels: int, side: int, n_classes: int) -> list[nn.Module]:
    padding = 0 if side >= 28 else 2  # LeNet-5's unpadded second layer would leave nothing of a tiny image
    side = (side // 2 + 2 * padding - 4) // 2
    return [
        *(nn.Conv2d(channels, 6, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU()),
        nn.Flatten(),
        *_dense(16 * side * side, 120, 84, n_classes),
    ]


def _torchvision_builder(name: str) -> Callable[..., nn.Module]:
    unknown = f"There is no built-in model {quoted(name)}. Use {', '.join(SMALL_MODELS)}"
    try:
        from torchvision import models
    except Exception as error:  # one built for another torch fails with RuntimeError, OSError and more
        if isinstance(error, ModuleNotFoundError) and error.name == "torchvision":
            raise UsageError(f"{unknown}, or install torchvision for its models, such as resnet18.") from None
        reason = f"{type(error).__name__}: {quoted(str(error))}"
        raise UsageError(
            f"{unknown}, or install the torchvision that matches torch {torch.__version__}: "
            f"this one fails to import ({reason})."
        ) from None
    if hasattr(models, "list_models"):
        names = models.list_models(module=models)
    else:
        names = [key for key, value in vars(models).items() if inspect.isfunction(value) and key[0] != "_"]
    if name not in names:
        raise UsageError(f"{unknown}, or one of torchvision's: {', '.join(sorted(names))}.")
    builder: Callable[..., nn.Module] = getattr(models, name)
    return builder


def _torchvision_model(recipe: Recipe, n_classes: int) -> nn.Module:
    builder = _torchvision_builder(recipe.model)
    options: dict[str, Any] = {"num_classes": n_classes}
    if recipe.model in ("googlenet", "inception_v3"):
        options.update(aux_logits=False, init_weights=True)  # else training returns several outputs
    elif recipe.model.startswith("vit_"):
        options.update(image_size=recipe.imgsz)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            model = builder(**options)  # no weights are named, so nothing is downloaded
            model.eval()(torch.zeros(1, *recipe.input_shape))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UsageError(
            f"{recipe.model} cannot take {recipe.imgsz}x{recipe.imgsz} images ({quoted(str(error))}). "
            "Leave --imgsz out, or try 224."
        ) from None
    return model.train()
