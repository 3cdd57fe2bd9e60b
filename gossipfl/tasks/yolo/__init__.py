"""Object detection with Ultralytics, which is optional and under the AGPL. None of its code is copied here.

Only `bridge.library` imports it.
"""

from __future__ import annotations

import json
import os
from pathlib import Path

from gossipfl.data.files import suffix
from gossipfl.store.folder import model_file_at
from gossipfl.store.model_file import read_model

KIND = "detection"  # in a model's recipe
INSTALL = "In a clone of gossipfl, run: pip install '.[yolo]'"


def holds_detector(model: Path) -> bool:
    """`model` is a model file, or the folder that holds one."""
    if suffix(model.name) == ".pt" and not os.path.isdir(model):
        return True
    return is_detector(read_model(model_file_at(model)).recipe)


def is_detector(recipe: str) -> bool:
    try:
        return bool(json.loads(recipe)["kind"] == KIND)
    except (ValueError, TypeError, KeyError, RecursionError):
        return False
