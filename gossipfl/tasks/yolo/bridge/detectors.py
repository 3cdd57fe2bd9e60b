"""A detector from any of its files, and as the checkpoint that the `yolo` command takes."""

from __future__ import annotations

import contextlib
import copy
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator

import torch

from gossipfl.errors import UsageError
from gossipfl.store.folder import model_file_at
from gossipfl.store.model_file import ModelFile, read_model
from gossipfl.tasks.yolo import is_detector
from gossipfl.tasks.yolo.bridge.library import MAY_DOWNLOAD, SCRATCH, ultralytics
from gossipfl.tasks.yolo.bridge.recipe import DetectorRecipe, checked_architecture, task_of
from gossipfl.tasks.yolo.growth import CLASS_BRANCH

CHECKPOINT_MARKER = "written_by_gossipfl"  # a key of our checkpoints


@dataclass(frozen=True)
class InitialModel:
    """The architecture, and perhaps the weights, that --model names."""

    architecture: dict[str, Any]
    weights: Any = None  # a trained model


@dataclass(frozen=True)
class Detector:
    """A detection model with the image size that it was trained at."""

    model: Any
    imgsz: int

    def checkpoint(self, settings: dict[str, Any] | None = None) -> bytes:
        """A best.pt. It holds float32, so that its weights are exactly those of model.safetensors."""
        arguments = {**(settings or {}), "task": task_of(self.model.yaml), "imgsz": self.imgsz}
        buffer = io.BytesIO()
        fields = {CHECKPOINT_MARKER: True, "model": self.model, "train_args": arguments, "epoch": -1}
        torch.serialization.save({**fields, "version": ultralytics.__version__}, buffer)
        return buffer.getvalue()

    def as_yolo(self) -> Any:
        """As an `ultralytics.YOLO`, which can be made only from a file."""
        (SCRATCH / "model.pt").write_bytes(self.checkpoint())
        return ultralytics.YOLO(str(SCRATCH / "model.pt"))


def open_initial_model(name: str) -> InitialModel:
    path = Path(name).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        with _as_usage_error(name):
            try:
                return InitialModel(checked_architecture(ultralytics.nn.tasks.yaml_model_load(path)))
            except FileNotFoundError:
                raise ValueError(
                    "it is neither a file nor an Ultralytics model such as yolov8n.yaml"
                ) from None
    if not os.path.exists(path):
        path = _download(path if path.suffix else Path(f"{path}.pt"))
    model = open_detector(path).model
    return InitialModel(checked_architecture(model.yaml), model)


def open_detector(path: Path) -> Detector:
    """From a .pt file, a model.safetensors or the folder that holds one."""
    if path.suffix.lower() != ".pt":
        file = read_model(model_file_at(path))
        with _as_usage_error(path):
            if not is_detector(file.recipe):
                raise ValueError("it does not come from a detection run")
            return rebuild(file)
    if not os.path.isfile(path):
        raise UsageError(f"The model {path} does not exist.")
    with _as_usage_error(path):
        # Under a name of ours: Ultralytics drops quotes from paths, and replaces files that it knows by name.
        link = SCRATCH / "given.pt"
        link.unlink(missing_ok=True)
        link.symlink_to(path.absolute())
        model = ultralytics.YOLO(str(link)).model
        checked_architecture(model.yaml)
        imgsz = model.args.get("imgsz", 640)
        return Detector(model, imgsz if isinstance(imgsz, int) else max(imgsz))


def rebuild(file: ModelFile) -> Detector:
    recipe = DetectorRecipe.from_json(file.recipe)
    kinds = ultralytics.nn.tasks
    model = (kinds.SegmentationModel if task_of(recipe.architecture) == "segment" else kinds.DetectionModel)(
        with_classes(recipe.architecture, len(file.classes)), verbose=False
    )
    state = {name: torch.tensor(array) for name, array in file.tensors.items()}
    for name, module in model.named_modules():
        if CLASS_BRANCH.match(name):
            _resize(module, name, state)
    model.load_state_dict(state)
    model.names, model.nc = dict(enumerate(file.classes)), len(file.classes)
    return Detector(model.eval(), recipe.imgsz)


def first_output(output: Any) -> Any:
    """The boxes and scores, however deep a head has put them."""
    return first_output(output[0]) if isinstance(output, (tuple, list)) else output


def with_classes(architecture: dict[str, Any], classes: int) -> dict[str, Any]:
    return {**copy.deepcopy(architecture), "nc": classes}


def _resize(module: Any, name: str, state: dict[str, torch.Tensor]) -> None:
    """Fine-tuning can keep the wider class branch of the checkpoint that it began from."""
    weight = state.get(f"{name}.weight")
    if weight is None or weight.shape == module.weight.shape:
        return
    if isinstance(module, torch.nn.Conv2d):
        module.groups = len(weight) if module.groups > 1 else 1
        module.out_channels, module.in_channels = len(weight), weight.shape[1] * module.groups
    else:
        module.num_features = len(weight)
    for key, tensor in module.state_dict(keep_vars=True).items():
        tensor.data = torch.empty_like(state[f"{name}.{key}"])


def _download(path: Path) -> Path:
    """Ultralytics' own weights, as its command would fetch them. Nothing is tried without a network."""
    downloads = ultralytics.utils.downloads
    if os.path.isfile(path):
        return path
    if str(path) not in downloads.GITHUB_ASSETS_NAMES:
        raise UsageError(
            f"The model {path} does not exist. --model takes a file, or a name such as yolov8n.pt."
        )
    if MAY_DOWNLOAD and _has_default_route():
        with contextlib.suppress(Exception):
            if os.path.isfile(fetched := downloads.attempt_download_asset(str(path))):
                return Path(fetched)
    raise UsageError(
        f"{path} is not in this folder and cannot be downloaded. Fetch it on another machine from "
        "https://github.com/ultralytics/assets/releases and copy it here, or name it with --model PATH. "
        f"To train from scratch, use --model {path.with_suffix('.yaml')}."
    )


def _has_default_route() -> bool:
    try:
        return any(line.split()[1] == "00000000" for line in Path("/proc/net/route").read_text().splitlines())
    except OSError:
        return True  # not Linux, so there is no telling


@contextlib.contextmanager
def _as_usage_error(name: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # unpickling and building a model raise nearly every type
        reason = " ".join(str(error).replace(str(SCRATCH / "given.pt"), "it").split()) or type(error).__name__
        raise UsageError(f"Cannot use {name} as a detection model: {reason.rstrip('.'):.300}.") from error
