"""What defines a detector, apart from its weights and classes. Model files hold the JSON form for good."""

from __future__ import annotations

import itertools
import json
import re
from dataclasses import dataclass
from typing import Any, Dict

import msgspec
import torch

from gossipfl.data.names import quoted
from gossipfl.tasks.yolo import KIND
from gossipfl.tasks.yolo.bridge.library import ultralytics

_HEADS = {"Detect": "detect", "v10Detect": "detect", "Segment": "segment", "Segment26": "segment"}
_NOT_ARCHITECTURE = ("yaml_file", "nc", "ch", "channels")
_MAX_CHARS = 2**16  # as JSON, which spells out what YAML's aliases repeat
_ACTIVATION = re.compile(r"(torch\.)?nn\.\w+\([0-9., ]*\)")


@dataclass(frozen=True)
class DetectorRecipe:
    """What is needed to rebuild a detector from its weights."""

    imgsz: int
    architecture: Dict[str, Any]  # as in Ultralytics' model YAML

    def to_json(self) -> str:
        return json.dumps({"kind": KIND, **vars(self)}, sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> DetectorRecipe:
        """Raises ValueError, with the reason as a clause."""
        try:
            recipe = msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise ValueError(f"its recipe is damaged ({error})") from None
        if not 32 <= recipe.imgsz <= 4096:
            raise ValueError(f"its images are {recipe.imgsz} pixels wide")
        return cls(recipe.imgsz, checked_architecture(recipe.architecture))


def task_of(architecture: dict[str, Any]) -> str:
    return _HEADS[architecture["head"][-1][2]]


def checked_architecture(model_yaml: dict[str, Any]) -> dict[str, Any]:
    """Raises ValueError unless all layers are plain ones: Ultralytics passes some of this text to eval."""
    pieces = json.JSONEncoder(skipkeys=True, default=str).iterencode(model_yaml)
    if any(total > _MAX_CHARS for total in itertools.accumulate(map(len, pieces))):
        raise ValueError(f"its description is over {_MAX_CHARS // 1024} KiB")
    try:
        layers = [str(name) for _, _, name, _ in (*model_yaml["backbone"], *model_yaml["head"])]
    except (KeyError, TypeError, ValueError):
        raise ValueError("it does not describe a YOLO model") from None
    if not layers or layers[-1] not in _HEADS:
        raise ValueError(f"it ends in {quoted(''.join(layers[-1:]))}, and only boxes and masks are supported")
    for name in layers:
        module = torch.nn if name.startswith("nn.") else ultralytics.nn.modules
        kind = getattr(module, name.split(".")[-1], None)
        if name == "TorchVision" or not (isinstance(kind, type) and issubclass(kind, torch.nn.Module)):
            raise ValueError(f"{quoted(name)} is no supported layer of Ultralytics {ultralytics.__version__}")
    if not _ACTIVATION.fullmatch(str(model_yaml.get("activation") or "nn.SiLU()")):
        raise ValueError(f"{quoted(str(model_yaml['activation']))} is not a plain activation")
    return {key: value for key, value in model_yaml.items() if key not in _NOT_ARCHITECTURE}
