"""The loop that learns well: a budget, a rate that falls with the fleet's progress, and one end for all."""

import contextlib
import math
from typing import Any, Callable, Iterable, Iterator, List, Mapping, Optional, Sequence

from gossipfl.errors import UsageError

_WARM_UP_STEPS = 20  # in each round and process, so that a fresh optimizer does not disturb a trained model


def lr_factor(progress: float, steps: int, length: float = 1.0) -> float:
    """The learning rate as a fraction of its peak: linear warm-up, then cosine decay.

    `length` is the round's, over a full run's. A short one has too few steps to settle from the full rate.
    """
    return min((steps + 1) / _WARM_UP_STEPS, 1.0) * (1 + math.cos(math.pi * progress)) / 2 * math.sqrt(length)


def ordered_gain(lr: float, peaks: Sequence[float]) -> float:
    """What takes the first group's peak to the `lr` of an order, which is 0 if there is none."""
    return lr / peaks[0] if lr and peaks and peaks[0] else 1.0


class _RateSchedule:
    """Sets the rate of each parameter group that neither a scheduler nor the loop sets."""

    def __init__(self, optimizer: Any, warn: Callable[[str], None]) -> None:
        optimizers = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer] if optimizer else []
        self._groups = [group for each in optimizers for group in each.param_groups]
        self._peaks = [_rate_of(group) for group in self._groups]
        self._ours = dict(enumerate(self._peaks))  # by group, the rate that we last saw or set
        self._warn, self._moved = warn, not self._groups

    def set(self, factor: float, ordered_lr: float) -> None:
        self._give_way()
        for index in self._ours:
            rate = self._peaks[index] * factor * ordered_gain(ordered_lr, self._peaks)
            self._groups[index]["lr"] = self._ours[index] = rate

    def check_for_zero(self, *, report: bool) -> None:
        self._moved = self._moved or any(group.get("lr") != 0 for group in self._groups)
        if report and not self._moved:
            self._moved = True
            self._warn(
                "The learning rate has been 0 at every step so far, so nothing is learnt. "
                "Give the optimizer a rate, or step its scheduler."
            )

    def restore(self) -> None:
        self._give_way()
        for index in self._ours:
            self._groups[index]["lr"] = self._peaks[index]

    def _give_way(self) -> None:
        """Most schedulers leave `initial_lr` in a group. The others show when they first change its rate."""
        untouched = len(self._ours) == len(self._groups)
        for index, rate in list(self._ours.items()):
            group = self._groups[index]
            if "initial_lr" in group or group.get("lr") is None or _rate_of(group) != rate:
                del self._ours[index]
        if untouched and len(self._ours) < len(self._groups):
            self._warn(
                "This loop sets the learning rate itself, so batches() leaves it alone. To end with the "
                "fleet, a schedule should follow node.progress. schedule=False hides this message."
            )


def _rate_of(group: Mapping[str, Any]) -> float:
    return float(group.get("lr") or 0)


def until_done(
    node: Any,
    loader: Iterable[Any],
    optimizer: Any,
    samples: int,
    count: Callable[[], int],
    lr: Callable[[], float],
    warn: Callable[[str], None],
) -> Iterator[Any]:
    """What `Node.batches` yields. The node holds `samples`, and `count` gives those trained so far."""
    rates, steps, batches = _RateSchedule(optimizer, warn), 0, length_of(loader)
    try:
        while not node.done:
            began = steps
            for index, batch in enumerate(loader):
                rates.set(lr_factor(node.progress, steps), lr())
                counted = count()
                yield batch
                steps += 1
                if count() == counted:  # or the loop has called `step` itself
                    advice = "Call node.step(n) yourself in the loop."
                    node.step(batch_length(batch, index, loader, samples, batches, advice))
                rates.check_for_zero(report=steps >= _WARM_UP_STEPS or node.done)
                if node.done:
                    return
            if steps == began:
                raise UsageError(
                    "The loader gives no batch. It must be one that can be gone through again and again, "
                    "such as a DataLoader or a list, and not a generator."
                )
    finally:
        rates.restore()


def length_of(value: Any) -> int:
    """0 if it has none."""
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(value)
    return 0


def batch_length(batch: Any, index: int, loader: Any, samples: int, batches: int, advice: str) -> int:
    """The samples in the batch at `index` of a pass over `samples`, in so many `batches` or an unknown 0.

    Shapes come second to the loader's word: a first dimension may be time, or an image's channels.
    """
    size = getattr(loader, "batch_size", None)
    if isinstance(size, int) and size > 0:
        left = length_of(getattr(loader, "sampler", None)) - index * size
        return left if 0 < left < size else size
    lengths = _common_lengths(batch) or []
    for length in (*lengths, length_of(batch) if isinstance(batch, (list, tuple)) else 0):
        if length and batches and abs(samples / length - batches) < 1:
            return length
    if lengths:
        return lengths[0]
    if batches:
        return math.ceil(samples / batches)
    raise UsageError(f"Cannot tell how many samples a batch of type {type(batch).__name__} has. {advice}")


def _common_lengths(value: Any) -> Optional[List[int]]:
    """The counts of samples that all its parts allow, the likeliest first. None if it allows any."""
    if hasattr(value, "shape"):
        return [int(length) for length in value.shape[:2]] or None
    if not isinstance(value, (Mapping, list, tuple)):
        return None
    allowed = []
    for part in value.values() if isinstance(value, Mapping) else value:
        lengths = _common_lengths(part)
        if isinstance(part, (list, tuple)) and part:
            lengths = [len(part), *(lengths or ())]  # it may hold one entry for each sample
        if lengths is not None:
            allowed.append(lengths)
    return [length for length in allowed[0] if all(length in each for each in allowed)] if allowed else None
