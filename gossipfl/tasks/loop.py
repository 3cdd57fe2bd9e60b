"""The training loop of `gossipfl run`, for built-in tasks and task files alike."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence

import torch

from gossipfl.adapters.base import Adapter
from gossipfl.adapters.factory import adapt
from gossipfl.adapters.portable.batches import lr_factor, ordered_gain
from gossipfl.adapters.portable.sharing import PRIVATE_PREFIX, Sharing
from gossipfl.api.session import Session
from gossipfl.node.model.enrolment import Enrolment, Evaluate, Evaluation, Grow, PeerLayout
from gossipfl.tasks.batch_size import BatchSize
from gossipfl.tasks.devices import mixed_precision
from gossipfl.tasks.scores import Batch, Loss
from gossipfl.weights.tensor_bytes import Array, Tensors, under

_PEAK_RATE, _FINE_TUNING_RATE = 0.05, 0.01
_NEW_HEAD_GAIN = 5  # on pretrained weights, the head alone starts at random
_MAX_GRADIENT_NORM = 2.0
# Under skew, a node's gradient is mostly a part that the others' cancel. Clipping all of them to one length
# would silence the nodes whose classes fare worst, which cost 8 points with two classes on each of eight.
_MAX_SKEWED_GRADIENT_NORM = 10.0
_LOOSENING_STEPS = 300  # as a short round has too few steps to mend a wild one
_EVALUATIONS = 10  # in a run, at most
EVALUATION_SHARE = 0.1  # of the time, at most
REPORT_SECONDS = 2.0


@dataclass(frozen=True)
class Task:
    """Everything that `Loop` needs to train and score one model."""

    model: torch.nn.Module
    optimizer: Any
    loss: Loss
    samples: int
    batches: Callable[[], Iterator[Batch]]  # endless, shuffled, on the device
    evaluate: Evaluate
    classes: tuple[str, ...] = ()
    recipe: str = ""
    data_id: str | None = None
    supplied: bool = False
    clipped: bool = True  # lets the default optimizer use one learning rate for every model
    mixed_precision: bool = False
    share: str = "all"
    sample_ids: Array | None = None
    batch_size: BatchSize | None = None  # which `batches` follows
    grow: Grow | None = None
    adapts_to: Callable[[PeerLayout], bool] | None = None


def default_optimizer(
    model: torch.nn.Module, lr: float | None, *, supplied: bool, heads: Sequence[str] = ()
) -> torch.optim.Optimizer:
    """SGD. Adam would scale up the faint gradients of classes that a node lacks, and so unlearn them."""
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    new = [trained.pop(name) for name in list(trained) if name.rpartition(".")[0] in heads]
    rate = lr or (_FINE_TUNING_RATE if supplied else _PEAK_RATE)
    groups: list[dict[str, Any]] = [
        {"params": list(trained.values())},
        {"params": new, "lr": rate * _NEW_HEAD_GAIN},
    ]
    return torch.optim.SGD(groups[: 1 + bool(new)], rate, momentum=0.9, weight_decay=1e-4)


def _rates(task: Task) -> list[float]:
    return [group["lr"] for group in task.optimizer.param_groups]


class Loop:
    """Trains a Task with warm-up and cosine decay, both driven by the fleet's progress."""

    def __init__(self, task: Task, private: Sequence[str] = ()) -> None:
        self._private = private
        self.metrics: dict[str, float] = {}  # the latest loss and scores
        self._task = task
        self._batches = task.batches()
        self._peaks = _rates(task)
        self._adapter: Adapter | None = None
        self._epochs = 1.0  # of a full run
        self._steps = 0

    @property
    def task(self) -> Task:
        return self._task

    def take(self, task: Task) -> None:
        """Goes on with other data, and perhaps another model. Call it before the task is enrolled."""
        if task.optimizer is not self._task.optimizer:  # else its rates are those of the last step
            self._peaks, self._adapter = _rates(task), None
        self._task, self._batches = task, task.batches()

    def enrolment(self, epochs: float) -> Enrolment:
        task, self._epochs = self._task, epochs
        self._adapter = self._adapter or adapt(task.model, task.optimizer, Sharing(task.share, self._private))
        return Enrolment(
            self._adapter,
            task.samples,
            task.classes,
            task.recipe,
            task.data_id,
            epochs,
            task.supplied,
            resumable=True,
            waits_for_links=True,
            sample_ids=task.sample_ids,
            evaluate=self.score,
            grow=task.grow,
            adapts_to=task.adapts_to,
        )

    def step(
        self, progress: float, length: float = 1.0, lr: float = 0.0, skew: float = 0.0
    ) -> tuple[int, torch.Tensor]:
        """Returns the batch's size and loss. `lr` replaces the first group's peak, and scales the others'."""
        task, factor = self._task, lr_factor(progress, self._steps, length)
        factor *= ordered_gain(lr, self._peaks)
        for group, peak in zip(task.optimizer.param_groups, self._peaks):
            group["lr"] = peak * factor
        inputs, target = next(self._batches)
        task.optimizer.zero_grad(set_to_none=True)
        with mixed_precision(target.device) if task.mixed_precision else contextlib.nullcontext():
            loss = task.loss(task.model(*inputs), target)
        loss.backward()
        if task.clipped:
            parameters = [each for group in task.optimizer.param_groups for each in group["params"]]
            loose = skew * min(self._steps / _LOOSENING_STEPS, 1)
            limit = (1 - loose) * _MAX_GRADIENT_NORM + loose * _MAX_SKEWED_GRADIENT_NORM
            torch.nn.utils.clip_grad_norm_(parameters, limit)
        task.optimizer.step()
        self._steps += 1
        return len(target), loss.detach()

    def evaluate(self) -> dict[str, float]:
        scores = self.score(None).figures.metrics
        self.metrics = {**self.metrics, **scores}
        return scores

    def score(self, among: tuple[str, ...] | None) -> Evaluation:
        model = self._task.model
        modes = [(module, module.training) for module in model.modules()]  # some may be frozen on purpose
        model.eval()
        try:
            with torch.no_grad():
                return self._task.evaluate(among)
        finally:
            for module, mode in modes:
                module.training = mode

    def fine_tuned(self) -> tuple[Tensors, dict[str, float]]:
        """The tensors and scores after a whole run on our data alone. The model is then put back."""
        adapter, task = self._adapter, self._task
        assert adapter
        tensors, optimizer, local = adapter.tensors(), adapter.optimizer_state(), adapter.local_state()
        trained, budget, self._steps = 0, self._epochs * task.samples, 0
        if task.batch_size:
            task.batch_size.adapt(budget, nodes=1, skew=0)
        try:
            while trained < budget:
                trained += self.step(trained / budget)[0]
            private = under(PRIVATE_PREFIX, dict(adapter.local_state().tensors))
            return {**adapter.tensors(), **private}, self.score(None).figures.metrics
        finally:
            adapter.load(tensors)
            adapter.load_optimizer(optimizer)
            adapter.load_local(local)

    def train(self, session: Session, after_step: Callable[[], object]) -> None:
        """Trains until the fleet's budget is spent, evaluating and recording the loss now and then."""
        # A node that enters a run in progress evaluates the model it received at once.
        due_progress, due_time = 0.0 if session.progress > 0.01 else 1 / _EVALUATIONS, 0.0
        self._steps, sizes = 0, self._task.batch_size
        losses: list[torch.Tensor] = []
        reported = time.monotonic() - REPORT_SECONDS / 2
        while not session.done:
            progress, now = session.progress, time.monotonic()
            if progress >= due_progress and now >= due_time:
                with session.away():
                    scores = self.evaluate()
                session.record(self.metrics)
                session.log.info("evaluated", progress=progress, **scores, peers=len(session.peers))
                due_progress = (math.floor(progress * _EVALUATIONS) + 1) / _EVALUATIONS
                due_time = now + (time.monotonic() - now) / EVALUATION_SHARE
            length = min(session.epochs / self._epochs, 1)
            if sizes:
                sizes.adapt(self._epochs * self._task.samples, session.trainers, session.skew)
                session.set_step_gain(sizes.step_gain)
            samples, loss = self.step(progress, length, session.lr, session.skew)
            session.step(samples)
            losses.append(loss)
            if now - reported >= REPORT_SECONDS or session.done:
                # Read only now and then: each read makes the CPU wait for the GPU.
                self.metrics = {**self.metrics, "loss": float(torch.stack(losses).float().mean())}
                session.record({"loss": self.metrics["loss"]})
                losses, reported = [], now
            after_step()
