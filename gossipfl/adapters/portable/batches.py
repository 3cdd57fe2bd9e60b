"""The loop that learns well: a budget, a rate that falls with the fleet's progress, and one end for all."""

import math
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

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


def until_done(
    node: Any, loader: Iterable[Any], optimizer: Any, count: Callable[[], int], lr: Callable[[], float]
) -> Iterator[Any]:
    """What `Node.batches` yields. `count` gives the samples that the node has counted so far."""
    optimizers = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer] if optimizer else []
    groups = [group for each in optimizers for group in each.param_groups]
    peaks, steps = [float(group["lr"]) for group in groups], 0
    try:
        while not node.done:
            began = steps
            for batch in loader:
                factor, counted = lr_factor(node.progress, steps) * ordered_gain(lr(), peaks), count()
                for group, peak in zip(groups, peaks):
                    group["lr"] = peak * factor
                yield batch
                steps += 1
                if count() == counted:  # or the loop has called `step` itself
                    node.step(batch_length(batch))
                if node.done:
                    return
            if steps == began:
                raise UsageError(
                    "The loader gives no batch. It must be one that can be gone through again and again, "
                    "such as a DataLoader or a list, and not a generator."
                )
    finally:
        for group, peak in zip(groups, peaks):
            group["lr"] = peak


def batch_length(batch: Any) -> int:
    """That of its first tensor or array."""
    pending = [batch]
    while pending:
        part = pending.pop()
        if len(getattr(part, "shape", ())):
            return int(part.shape[0])
        if isinstance(part, (Mapping, list, tuple)):
            pending.extend(reversed(list(part.values() if isinstance(part, Mapping) else part)))
    raise UsageError(
        f"Cannot tell how many samples a batch of type {type(batch).__name__} has. "
        "Call node.step(n) yourself in the loop."
    )
