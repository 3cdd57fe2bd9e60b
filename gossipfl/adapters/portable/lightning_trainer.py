"""The callback for Lightning's `Trainer`. Lightning is imported when one is made."""

import importlib
import math
import sys
import warnings
from typing import Any, Callable, List, Mapping, Optional, Tuple

from gossipfl.adapters.portable.batches import batch_length
from gossipfl.adapters.portable.trainer_link import TrainerLink
from gossipfl.errors import UsageError

_NEVER = 10**15  # as a scheduler's frequency


def make_lightning_callback(join: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """It suits both of Lightning's packages, whichever the program has imported."""
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    bases = [importlib.import_module(name).Callback for name in names or ["lightning.pytorch"]]
    return type("GossipCallback", (_LightningHooks, *bases), {})(TrainerLink(join, arguments))


class _LightningHooks:
    """Trains until the fleet's budget is spent, and steps the module's schedulers by the fleet's progress."""

    def __init__(self, link: TrainerLink) -> None:
        self._link = link
        self._limits: Optional[Tuple[Any, ...]] = None  # the Trainer's own, while they are lifted
        self._schedules: List[Tuple[Any, int]] = []  # each scheduler, and its steps in a whole run
        self._samples = self._global_step = 0

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """The optimizers have been made for the user's limits. A fast node needs more than its share."""
        self._limits = self._swap_limits(trainer, (-1, -1, None, None))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Lightning has loaded its own checkpoint by now, so the stored run, if any, has the last word."""
        assert self._limits
        link, (max_epochs, max_steps, _, _) = self._link, self._limits
        loader = trainer.train_dataloader
        samples, batches = link.samples_in(loader), trainer.num_training_batches
        if not math.isfinite(batches):
            batches = samples / (getattr(loader, "batch_size", None) or 1)
        per_epoch = max(math.ceil(batches / trainer.accumulate_grad_batches), 1)
        limits = [limit for limit in (max_epochs or -1, max_steps / per_epoch) if limit > 0]
        epochs = link.arguments.get("epochs") or min(limits, default=0)
        if not epochs:
            raise UsageError("The fleet needs a budget. Give the Trainer max_epochs or max_steps.")
        link.open(module, list(trainer.optimizers), samples=samples, epochs=epochs)
        self._samples, self._global_step, self._schedules = 0, trainer.global_step, []
        for config in trainer.lr_scheduler_configs if module.automatic_optimization else ():
            if not config.reduce_on_plateau:
                length = epochs * (per_epoch if config.interval == "step" else 1) / config.frequency
                self._schedules.append((config.scheduler, math.ceil(length)))
                config.frequency = _NEVER
        self._follow_progress()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        self._samples += batch_length(batch)
        if isinstance(outputs, Mapping) and "loss" in outputs:
            self._link.record({"loss": outputs["loss"] * trainer.accumulate_grad_batches})
        if trainer.global_step == self._global_step:  # it is accumulating gradients
            return
        samples, self._samples, self._global_step = self._samples, 0, trainer.global_step
        if trainer.log_every_n_steps and trainer.global_step % trainer.log_every_n_steps == 0:
            self.on_validation_end(trainer, module)
        if self._link.step(samples):
            trainer.should_stop = True
        self._follow_progress()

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
            self._swap_limits(trainer, limits)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.on_fit_end(trainer, module)
        self._link.close(exception)

    def _swap_limits(self, trainer: Any, limits: Tuple[Any, ...]) -> Tuple[Any, ...]:
        fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        before = fit.max_epochs, epoch.max_steps, fit.min_epochs, epoch.min_steps
        fit.max_epochs, epoch.max_steps, fit.min_epochs, epoch.min_steps = limits
        return before

    def _follow_progress(self) -> None:
        for scheduler, length in self._schedules:
            due = min(int(self._link.progress * length), length - 1)
            while scheduler.last_epoch < due:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # that it steps before the optimizer has
                    scheduler.step()
