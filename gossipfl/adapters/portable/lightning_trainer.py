"""The callback for Lightning's `Trainer`. Lightning is imported when one is made."""

import importlib
import math
import sys
from typing import Any, Callable, List, Mapping, Optional, Tuple

from gossipfl.adapters.portable.batches import batch_length, length_of
from gossipfl.adapters.portable.trainer_link import TrainerLink
from gossipfl.errors import UsageError

_NEVER = 10**15  # as a scheduler's frequency
_COUNTING_ADVICE = "Give the DataLoader a batch_size, or its data set a length."


def make_lightning_callback(join: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """It suits both of Lightning's packages, whichever the program has imported."""
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    bases = [importlib.import_module(name).Callback for name in names or ["lightning.pytorch"]]
    return type("GossipCallback", (_LightningHooks, *bases), {})(TrainerLink(join, arguments))


class _LightningHooks:
    """Trains until the fleet's budget is spent, and steps the module's schedulers by the fleet's progress."""

    def __init__(self, link: TrainerLink) -> None:
        self._link = link
        self._limits: Optional[Tuple[Any, ...]] = None  # the Trainer's own, while we may raise them
        self._schedules: List[Tuple[Any, int]] = []  # each scheduler, and its steps in a whole run
        self._samples = self._global_step = 0
        self._pass = (0, 0)  # the samples and the batches in a whole pass over the loader

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """A fast node may resume from beyond the user's limits. `fast_dev_run` joins no fleet."""
        if not trainer.fast_dev_run:
            self._limits = trainer.max_epochs, trainer.max_steps, trainer.min_epochs, trainer.min_steps
            most = (-1, -1) if trainer.ckpt_path or trainer.global_step else self._limits[:2]
            _set_limits(trainer, (*most, None, None))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Lightning has loaded its own checkpoint by now, so the stored run, if any, has the last word."""
        if not self._limits:
            return
        link, (max_epochs, max_steps, _, _) = self._link, self._limits
        loader = trainer.train_dataloader
        samples, batches = link.samples_in(loader), trainer.num_training_batches
        known = batches if math.isfinite(batches) else 0
        whole = length_of(loader) if hasattr(loader, "dataset") else known  # it may be a list of loaders
        self._pass = samples, whole
        size = getattr(loader, "batch_size", None) or (samples / whole if whole else 0)
        # With `limit_train_batches`, one of the Trainer's epochs is less than a pass.
        limited = size and samples and known and known != whole
        passes = batches * size / samples if limited else 1
        per_epoch = max(math.ceil((known or samples / (size or 1)) / trainer.accumulate_grad_batches), 1)
        limits = [limit for limit in (max_epochs or -1, max_steps / per_epoch) if limit > 0]
        epochs = (link.arguments.get("epochs") or 0) / passes or min(limits, default=0)
        if not epochs:
            raise UsageError("The fleet needs a budget. Give the Trainer max_epochs or max_steps.")
        link.open(module, list(trainer.optimizers), samples=samples, epochs=epochs * passes)
        self._samples, self._global_step, self._schedules = 0, trainer.global_step, []
        for config in trainer.lr_scheduler_configs if module.automatic_optimization else ():
            if not config.reduce_on_plateau:
                length = epochs * (per_epoch if config.interval == "step" else 1) / config.frequency
                self._schedules.append((config.scheduler, math.ceil(length)))
                config.frequency = _NEVER
        self._follow_progress(trainer)

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int, *_: Any
    ) -> None:
        if not self._limits:
            return
        self._samples += batch_length(batch, index, trainer.train_dataloader, *self._pass, _COUNTING_ADVICE)
        if isinstance(outputs, Mapping) and "loss" in outputs:
            self._link.record({"loss": outputs["loss"] * trainer.accumulate_grad_batches})
        if trainer.global_step == self._global_step:  # it is accumulating gradients
            return
        samples, self._samples, self._global_step = self._samples, 0, trainer.global_step
        if trainer.log_every_n_steps and trainer.global_step % trainer.log_every_n_steps == 0:
            self.on_validation_end(trainer, module)
        if self._link.step(samples):
            trainer.should_stop = True
        self._follow_progress(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._follow_progress(trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._link.record({name: value for name, value in trainer.callback_metrics.items() if name != "loss"})

    def on_train_end(self, trainer: Any, module: Any) -> None:
        """Checkpoints that stand for the latest model are written again. One chosen by a metric stays."""
        self._link.close()
        for callback in trainer.checkpoint_callbacks:
            latest = getattr(callback, "best_model_path", "") if not getattr(callback, "monitor", 1) else ""
            for path in filter(None, (getattr(callback, "last_model_path", ""), latest)):
                trainer.save_checkpoint(path, weights_only=callback.save_weights_only)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        limits, self._limits = self._limits, None
        if limits:
            _set_limits(trainer, limits)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.on_fit_end(trainer, module)
        self._link.close(exception)

    def _follow_progress(self, trainer: Any) -> None:
        """A fast node needs more than its share. Modules read the limits, so they only stay just ahead."""
        if not (self._limits and self._link.node):
            return
        reached = trainer.fit_loop.epoch_progress.current.processed, trainer.global_step
        most = (-1 if limit in (-1, None) else max(limit, at + 1) for limit, at in zip(self._limits, reached))
        _set_limits(trainer, (*most, None, None))
        for scheduler, length in self._schedules:
            self._link.catch_up(scheduler.step, scheduler.last_epoch, length)


def _set_limits(trainer: Any, limits: Tuple[Any, ...]) -> None:
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit.max_epochs, epoch.max_steps, fit.min_epochs, epoch.min_steps = limits
