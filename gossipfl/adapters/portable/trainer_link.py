"""What the callbacks for Hugging Face's Trainer and for Lightning have in common."""

import atexit
import contextlib
import threading
import warnings
from typing import Any, Callable, List, Mapping, Optional

from gossipfl.adapters.portable.peft_folder import peft_model_in
from gossipfl.errors import UsageError

_METRIC_SPELLINGS = {
    **dict.fromkeys(["eval_accuracy", "val_accuracy", "val_acc", "val/acc", "val/accuracy"], "accuracy"),
    **dict.fromkeys(["eval_loss", "val/loss"], "val_loss"),
}
_ROUNDING = 1e-6  # or 1 / 49 * 49 would fall short of a step
_open_links: List["TrainerLink"] = []


class TrainerLink:
    """A node that a trainer's hooks open and close, in place of a `with` block."""

    def __init__(self, join: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self.node: Any = None
        self.progress = 0.0  # the last that was known
        self.arguments = arguments
        self._join = join

    def open(self, model: Any, optimizer: Any, **defaults: Any) -> None:
        """The user's arguments win over the `defaults`."""
        for link in [link for link in _open_links if link is self or link.arguments == self.arguments]:
            link.close(KeyboardInterrupt())  # a trainer need not say that it has been interrupted
        share = "all" if peft_model_in(model) is None else "trainable"
        arguments = {"share": share, **defaults, **self.arguments}
        self.node = self._join(model, optimizer, **arguments).__enter__()
        self.progress = self.node.progress
        _open_links.append(self)
        # Saving needs threads, which can no longer be started when `atexit` has its turn.
        getattr(threading, "_register_atexit", atexit.register)(self.close, SystemExit())

    def samples_in(self, loader: Any) -> int:
        if "samples" in self.arguments:
            return int(self.arguments["samples"])
        for owner in ("sampler", "dataset"):
            with contextlib.suppress(TypeError, AttributeError):
                return len(getattr(loader, owner))
        raise UsageError("The training data has no length. Pass samples=N to the gossipfl callback.")

    def step(self, samples: int) -> bool:
        """Returns whether training is over. The model is then the fleet's."""
        if self.node:
            self.node.step(samples)
            self.progress = self.node.progress
            if self.node.done:
                self.close()
        return self.node is None

    def record(self, metrics: Mapping[str, Any]) -> None:
        """What a trainer logs is no reason to end its run."""
        for name, value in metrics.items() if self.node else ():
            try:
                self.node.record(**{_METRIC_SPELLINGS.get(name, name): value})
            except UsageError:
                warnings.warn(f'gossipfl does not record the metric "{name}".', stacklevel=1)

    def catch_up(self, step: Callable[[], object], taken: int, length: int) -> int:
        """Steps a schedule of `length` steps as far as the fleet has come. Returns the steps then `taken`."""
        due = min(int(self.progress * length + _ROUNDING), length - 1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it steps before the optimizer has
            for _ in range(taken, due):
                step()
        return max(taken, due)

    def close(self, error: Optional[BaseException] = None) -> None:
        node, self.node = self.node, None
        if node:
            _open_links.remove(self)
            node.__exit__(error and type(error), error, None)
