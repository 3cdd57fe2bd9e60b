"""Imports Ultralytics so that it stays off the network, prints nothing and uses a scratch settings folder.

It reads its environment variables once, on import, so no other module imports it directly.
"""

from __future__ import annotations

import logging
import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

from PIL import Image

from gossipfl.errors import GossipError, UsageError
from gossipfl.observe.logs import Log
from gossipfl.options.resolving import suggestion
from gossipfl.tasks.yolo import INSTALL

__all__ = ["MAY_DOWNLOAD", "SCRATCH", "checked_settings", "cv2", "send_warnings_to", "ultralytics"]

MAY_DOWNLOAD = os.environ.get("YOLO_OFFLINE", "").lower() not in ("1", "true")
_scratch = tempfile.TemporaryDirectory(prefix="gossipfl-yolo-")
SCRATCH = Path(_scratch.name)  # removed at exit

for _name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "ULTRALYTICS_API_KEY"):
    os.environ.pop(_name, None)  # under torchrun it would look for a process group
os.environ.update(
    YOLO_OFFLINE="true",
    YOLO_AUTOINSTALL="false",
    YOLO_VERBOSE="false",
    YOLO_CONFIG_DIR=str(SCRATCH),
    NO_ALBUMENTATIONS_UPDATE="1",
    OPENCV_LOG_LEVEL="OFF",
    OPENCV_FFMPEG_LOGLEVEL="-8",
)

_open_image = Image.open
try:
    import cv2
    import matplotlib
    import ultralytics.models.yolo.detect
    import ultralytics.models.yolo.segment
    import ultralytics.utils.downloads
    import ultralytics.utils.plotting
except Exception as _error:  # a torchvision built for another torch fails with RuntimeError and more
    if isinstance(_error, ModuleNotFoundError):
        raise GossipError(
            f"Detection needs the extra `yolo`, and {_error.name} is missing. {INSTALL}"
        ) from None
    _advice = (
        "OpenCV needs system libraries: apt install libgl1 libglib2.0-0"
        if re.search("libGL|libg(lib|thread)|libxcb", str(_error))
        else "Check that torchvision matches torch, and on a Jetson that NumPy is the image's."
    )
    raise GossipError(f"Ultralytics cannot be imported ({_error!s:.200}). {_advice}") from None

Image.open = _open_image  # Ultralytics' patch hides why a file is unreadable, and asks for a HEIF package
warnings.filterwarnings("ignore", "User provided device_type of .cuda.")  # its loss, on a CPU with old torch
_utils = ultralytics.utils
# Turn off analytics, and every experiment tracker that happens to be installed.
_utils.SETTINGS.update({name: False for name, value in _utils.SETTINGS.items() if value is True})
for _name in ("Arial.ttf", "Arial.Unicode.ttf"):  # or it fetches them, offline or not
    (_utils.USER_CONFIG_DIR / _name).symlink_to(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
_utils.LOGGER.handlers = [logging.NullHandler()]


def send_warnings_to(log: Log) -> None:
    class Forward(logging.Handler):
        """Passes Ultralytics' log records on to our log."""

        def emit(self, record: logging.LogRecord) -> None:
            text = " ".join(re.sub(r"\x1b\[[0-9;]*m|WARNING \S+", "", record.getMessage()).split())
            (log.warning if record.levelno >= logging.WARNING else log.debug)("ultralytics", detail=text)

    _utils.LOGGER.handlers = [Forward()]
    _utils.LOGGER.setLevel(logging.INFO)


def checked_settings(given: dict[str, Any]) -> Any:
    """Validates the settings, and fills in Ultralytics' defaults. Raises UsageError."""
    known = ultralytics.utils.DEFAULT_CFG_DICT
    for name in given:
        if name not in known:
            raise UsageError(
                f'Ultralytics {ultralytics.__version__} has no setting "{name}".' + suggestion(name, known)
            )
    try:
        found = ultralytics.cfg.get_cfg(overrides=dict(given))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"Ultralytics refuses a --yolo setting: {' '.join(str(error).split()):.300}"
        ) from None
    for name, least in (("nbs", 1), ("warmup_epochs", 0), ("close_mosaic", 0), ("lrf", 0)):
        if not isinstance(getattr(found, name), (int, float)) or not getattr(found, name) >= least:
            raise UsageError(
                f"--yolo {name} must be a number from {least}, not {getattr(found, name)!r:.40}."
            )
    return found
