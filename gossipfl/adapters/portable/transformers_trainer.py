"""The callback for Hugging Face's `Trainer`. transformers is imported when one is made."""

import functools
import importlib
import inspect
import math
from typing import Any, Callable, Dict, Mapping

from gossipfl.adapters.portable.batches import length_of
from gossipfl.adapters.portable.trainer_link import TrainerLink
from gossipfl.errors import UsageError

# A Trainer fixes the length of its loop before training begins, and a fast node needs more than its share.
# This is added to `max_steps` while it trains, so that the user's own figure can be told from it.
_ENDLESS = 10**15
_NOT_RECORDED = ("epoch", "total_flos", "_runtime", "_per_second", "_time")


def make_transformers_callback(join: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    base = importlib.import_module("transformers").TrainerCallback
    return type("GossipCallback", (_TransformersHooks, base), {})(TrainerLink(join, arguments))


def _asked_steps(args: Any) -> int:
    return int(args.max_steps - _ENDLESS if args.max_steps > _ENDLESS / 2 else args.max_steps)


def _trainer_being_made(args: Any) -> Any:
    """A callback is not told its Trainer, and has no hook before that reads `max_steps`."""
    kind, frame = importlib.import_module("transformers").Trainer, inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        if isinstance(caller, kind) and getattr(caller, "args", None) is args:
            return caller
        frame = frame.f_back
    raise UsageError("The gossipfl callback needs a transformers.Trainer, or a subclass of it.")


class _TransformersHooks:
    """Trains until the fleet's budget is spent, and runs the Trainer's schedule by the fleet's progress."""

    def __init__(self, link: TrainerLink) -> None:
        self._link = link
        self._own_scheduler = False
        self._scheduler: Any = None  # one that we step in the Trainer's place
        self._scheduler_steps = self._trained = 0
        self._samples = self._per_step = self._left_in_epoch = self._steps_alone = 0
        self._began = (0, 0.0)  # the Trainer's step, and the fleet's progress

    def on_init_end(self, args: Any, state: Any, control: Any, lr_scheduler: Any = None, **_: Any) -> None:
        if args.load_best_model_at_end:
            raise UsageError(
                "load_best_model_at_end would replace the fleet's model with this node's. Turn it off."
            )
        self._own_scheduler, trainer = lr_scheduler is not None, _trainer_being_made(args)
        for name, wrapper in (("train", self._train), ("log", self._log)):
            method = getattr(trainer, name)
            setattr(trainer, name, functools.wraps(method)(functools.partial(wrapper, method)))

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """The Trainer has loaded its own checkpoint by now, so the stored run, if any, has the last word."""
        if args.max_steps < _ENDLESS / 2:
            raise UsageError("Make the Trainer with the gossipfl callback in `callbacks=[...]`.")
        link, asked = self._link, _asked_steps(args)
        self._samples = link.samples_in(parts["train_dataloader"])
        self._per_step = args.train_batch_size * args.gradient_accumulation_steps
        per_epoch = max(math.ceil(self._samples / self._per_step), 1)
        epochs = link.arguments.get("epochs") or (asked / per_epoch if asked > 0 else args.num_train_epochs)
        batches = length_of(parts["train_dataloader"])
        if batches and asked <= 0:  # a user's schedule is made for the Trainer's count, whatever `samples` is
            per_epoch = math.ceil(batches / args.gradient_accumulation_steps)
        self._steps_alone = state.max_steps = math.ceil(epochs * per_epoch)
        state.num_train_epochs = math.ceil(epochs)
        if hasattr(state, "compute_steps"):  # for intervals that are given as a share of the run
            state.compute_steps(args, self._steps_alone)
        optimizer = getattr(parts["optimizer"], "optimizer", parts["optimizer"])
        link.open(parts["model"], optimizer, samples=self._samples, epochs=epochs)
        self._began = (state.global_step, link.progress)
        self._follow_progress(args, parts["lr_scheduler"], optimizer)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._left_in_epoch = self._samples

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Keeps `max_steps` at our best guess, and out of reach."""
        steps, gained = state.global_step - self._began[0], self._link.progress - self._began[1]
        left = steps * (1 - self._link.progress) / gained if gained > 0 else self._steps_alone
        state.max_steps = state.global_step + max(math.ceil(left), 2)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        samples = self._left_in_epoch if 0 < self._left_in_epoch < self._per_step else self._per_step
        self._left_in_epoch -= samples
        self._trained += samples
        if self._link.step(samples) or control.should_training_stop:
            self._finish(args, state, control)
        self._catch_up()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop and self._link.node:  # as with early stopping
            self._finish(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self._link.record(
            {key: value for key, value in (logs or {}).items() if not key.endswith(_NOT_RECORDED)}
        )

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._link.close()

    def _train(self, train: Any, *arguments: Any, **keywords: Any) -> Any:
        args = train.__self__.args
        args.max_steps, self._trained = _ENDLESS + _asked_steps(args), 0
        try:
            return train(*arguments, **keywords)
        except BaseException as error:
            self._link.close(error)
            raise
        finally:
            self._release_scheduler()
            args.max_steps = _asked_steps(args)

    def _log(self, log: Any, logs: Dict[str, float], *arguments: Any, **keywords: Any) -> Any:
        """The Trainer works its speed out from the endless `max_steps`."""
        if "train_samples_per_second" in logs and logs.get("train_runtime"):
            logs["train_samples_per_second"] = round(self._trained / logs["train_runtime"], 3)
        return log(logs, *arguments, **keywords)

    def _catch_up(self) -> None:
        if self._scheduler:
            kind: Any = type(self._scheduler).__bases__[0]
            step = functools.partial(kind.step, self._scheduler)
            self._scheduler_steps = self._link.catch_up(step, self._scheduler_steps, self._steps_alone)

    def _release_scheduler(self) -> None:
        scheduler, self._scheduler = self._scheduler, None
        if scheduler:
            scheduler.__class__ = type(scheduler).__bases__[0]

    def _finish(self, args: Any, state: Any, control: Any) -> None:
        """Before the Trainer saves, so that its last checkpoint is the fleet's model."""
        self._link.close()
        args.max_steps, state.max_steps = _asked_steps(args), state.global_step
        control.should_training_stop = True
        control.should_save = args.save_strategy != "no"

    def _follow_progress(self, args: Any, scheduler: Any, optimizer: Any) -> None:
        scheduler = getattr(scheduler, "scheduler", scheduler)
        if hasattr(scheduler, "patience"):  # it reacts to a metric, and has no length
            return
        if not hasattr(scheduler, "lr_lambdas"):
            # A subclass ignores the Trainer's steps. An attribute would end up in its checkpoints.
            self._release_scheduler()
            kind = type(scheduler)
            scheduler.__class__ = type(kind.__name__, (kind,), {"step": lambda *_: None})
            self._scheduler, self._scheduler_steps = scheduler, getattr(scheduler, "last_epoch", 0)
            self._catch_up()
            return
        shapes = scheduler.lr_lambdas
        if not self._own_scheduler:
            shapes = (
                importlib.import_module("transformers")
                .get_scheduler(
                    args.lr_scheduler_type,
                    optimizer,
                    args.get_warmup_steps(self._steps_alone),
                    self._steps_alone,
                    getattr(args, "lr_scheduler_kwargs", None),
                )
                .lr_lambdas
            )

        def by_progress(shape: Callable[[float], float]) -> Callable[[int], float]:
            return lambda _step: shape(self._link.progress * self._steps_alone)

        scheduler.lr_lambdas = [by_progress(shape) for shape in shapes]
        for group, peak, shape in zip(optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas):
            group["lr"] = peak * shape(0)
