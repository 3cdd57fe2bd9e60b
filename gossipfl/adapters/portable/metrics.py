"""The loss and scores that a user's loop gives to `record`, held until they are due to be published."""

import math
import time
from typing import Any, Dict, Mapping, Set

from gossipfl.errors import UsageError

SCORES = ("accuracy", "macro_f1", "mAP50", "mAP50-95")
MAX_RECORDED, MAX_METRIC_CHARS = 24, 64  # names, which leaves a row room for those of `evaluate`
PUBLISH_SECONDS = 2.0  # the least between two rows of metrics.csv


class MetricBuffer:
    """Keeps the mean of `loss` and the latest of each other metric, so that `record` suits every step."""

    def __init__(self) -> None:
        self._held: Dict[str, Any] = {}  # the sum of `loss`, and the latest of each other
        self._names: Set[str] = set()
        self._losses = 0
        self._taken_at = -math.inf

    def add(self, given: Mapping[str, Any]) -> None:
        values = {name: _checked_metric(name, value) for name, value in given.items()}
        if not self._names.issuperset(values):
            if len(self._names.union(values)) > MAX_RECORDED:
                new = next(name for name in values if name not in self._names)
                raise UsageError(f'record() takes {MAX_RECORDED} names at most, and "{new}" is past that.')
            self._names.update(values)
        if "loss" in values:
            values["loss"] = self._held.get("loss", 0.0) + values["loss"]
            self._losses += 1
        self._held.update(values)

    @property
    def due(self) -> bool:
        return time.monotonic() - self._taken_at >= PUBLISH_SECONDS if self._held else False

    def take(self) -> Dict[str, float]:
        metrics = {name: float(value) for name, value in self._held.items()}
        if "loss" in metrics:
            metrics["loss"] /= self._losses
        self._held, self._losses, self._taken_at = {}, 0, time.monotonic()
        return metrics


def _checked_metric(name: str, value: Any) -> Any:
    """A torch tensor for `loss` stays one, as each read would make the CPU wait for the GPU."""
    if not (0 < len(name) <= MAX_METRIC_CHARS and name.isprintable()):
        raise UsageError(
            f"A metric's name has 1 to {MAX_METRIC_CHARS} printable characters, unlike {name!r:.80}."
        )
    is_tensor = hasattr(value, "numel")
    try:
        if isinstance(value, (str, bytes)) or (is_tensor and value.numel() != 1):
            raise TypeError
        if is_tensor and name == "loss":
            return value.detach().float().reshape(())
        number = float(value.detach() if is_tensor else value)
    except (TypeError, ValueError, OverflowError):
        shown = f"an array of shape {list(value.shape)}" if getattr(value, "ndim", 0) else f"{value!r:.40}"
        raise UsageError(f"record() takes a single number as {name}, not {shown}.") from None
    if name in SCORES and (number < 0 or number > 1):
        raise UsageError(f"record() takes {name} as a share from 0 to 1, not {number:g}.")
    return number
