"""From the options of `gossipfl run` to Ultralytics' settings."""

from __future__ import annotations

import ast
import math
from typing import Any

from gossipfl.errors import UsageError
from gossipfl.options.definitions import TaskOptions

DEFAULT_MODELS = {"detect": "yolov8n.pt", "segment": "yolov8n-seg.pt"}
BATCH, _IMGSZ = 16, 640
_MIN_IMGSZ = 64  # below it, a last batch of one image leaves BatchNorm a single value
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_OWN_FLAGS = ("model", "data", "epochs", "batch", "imgsz", "device", "seed", "project", "name")
_REFUSED = {
    **{name: f"use --{name}" for name in _OWN_FLAGS},
    **dict.fromkeys(("resume", "exist_ok"), "the same command resumes a run by itself"),
    **dict.fromkeys(("time", "patience"), "the fleet ends together, after --epochs"),
    **dict.fromkeys(("save", "save_period", "save_dir"), "a node keeps its own checkpoints"),
    **dict.fromkeys(("split", "save_json"), "pass it to `yolo val` afterwards"),
    **dict.fromkeys(("task", "mode", "distill_model"), "only plain detection and segmentation are supported"),
    "overlap_mask": "masks are always kept as one map for each image",
    "quantize": "use `gossipfl export --precision` afterwards",
    "pretrained": "--model NAME.pt starts from weights, and --model NAME.yaml does not",
    "fraction": "use --shard",
    "cfg": "put the settings in the [yolo] table of a --config file",
}


def parse_overrides(options: TaskOptions) -> dict[str, Any]:
    """The settings given with --yolo and --lr, checked as far as is possible without Ultralytics."""
    if options.task not in (None, *DEFAULT_MODELS) or options.window:
        raise UsageError(
            f"{options.data} is a detection set. It takes --task detect or segment, and no --window."
        )
    for name in ("label", "ignore", "classes"):
        if getattr(options, name):
            raise UsageError(f"--{name} is not for detection: {options.data} names the classes. Drop it.")
    if (options.imgsz or _IMGSZ) < _MIN_IMGSZ:
        raise UsageError(f"--imgsz must be at least {_MIN_IMGSZ} for detection, not {options.imgsz}.")
    found = {}
    for name, _, text in (setting.partition("=") for setting in options.yolo):
        if name in _REFUSED:
            raise UsageError(f"--yolo cannot set {name}: {_REFUSED[name]}.")
        found[name] = _value(text.strip())
    if options.lr:
        found["lr0"] = options.lr
    return found


def with_defaults(overrides: dict[str, Any], options: TaskOptions, classes: int) -> dict[str, Any]:
    settings = dict(overrides)
    if str(settings.get("optimizer", "auto")).lower() == "auto":
        # Ultralytics chooses by the run's length, which nodes see differently. Use its short-run choice.
        usual = {"lr0": 0.01 / (4 + classes), "momentum": 0.9, "warmup_bias_lr": 0.0}
        settings = {**usual, **overrides, "optimizer": "AdamW"}
    return {
        "deterministic": False,  # it costs a GPU time, and no two runs of a fleet are alike anyway
        **settings,
        "epochs": math.ceil(options.epochs),
        "batch": options.batch or BATCH,
        "imgsz": options.imgsz or _IMGSZ,
        "seed": options.seed % 2**31,
        "plots": False,
    }


def _value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
