"""What a node does between two of Ultralytics' batches."""

from __future__ import annotations

import dataclasses
import math
import time
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from gossipfl.adapters.portable.batches import ordered_gain
from gossipfl.api.session import Session
from gossipfl.node.model.enrolment import Evaluation
from gossipfl.protocol.scores import Figures
from gossipfl.tasks.loop import EVALUATION_SHARE, REPORT_SECONDS
from gossipfl.tasks.yolo.bridge.ema import EmaAdapter
from gossipfl.tasks.yolo.bridge.results import ResultsTable
from gossipfl.tasks.yolo.bridge.scoring import plain_loader, predicting_only, score
from gossipfl.tasks.yolo.bridge.trainer import Batches, FleetTrainer
from gossipfl.tasks.yolo.data.detection_set import showing
from gossipfl.tasks.yolo.schedule import Schedule, StepSettings, lerp

_REJOIN_WARM_UP_STEPS = 10  # so that a late joiner's fresh optimizer does not disturb the model


class DetectionLoop:
    """Between Ultralytics' batches: mixes with peers, applies the schedule, and evaluates."""

    def __init__(
        self, trainer: FleetTrainer, adapter: EmaAdapter, session: Session, settings: Any, epochs: float
    ) -> None:
        """`epochs` is the length of a full round."""
        self.metrics: dict[str, float] = {}  # the latest loss and scores
        self.trainer = trainer
        self._adapter, self._session, self._epochs = adapter, session, epochs
        self._schedule = Schedule(*(getattr(settings, field.name) for field in dataclasses.fields(Schedule)))
        self._epoch = -1
        self._results = ResultsTable(session.folder.results_table, trainer)

    def train(self, source: Batches) -> Batches:
        """Yields batches until the round's budget is spent. Each is trained on before the next."""
        session, trainer = self._session, self.trainer
        one_pass = len(trainer.train_loader.dataset)
        due_samples, due_time = session.samples_trained + one_pass, 0.0
        losses: list[torch.Tensor] = []
        reported, share = time.monotonic(), session.share
        while not session.done:
            now = time.monotonic()
            if trainer.args.val and session.samples_trained >= due_samples and now >= due_time:
                with session.away():
                    scores = self.evaluate()
                session.record(self.metrics)
                session.log.info("evaluated", progress=session.progress, **scores, peers=len(session.peers))
                due_samples = session.samples_trained + one_pass
                due_time = now + (time.monotonic() - now) / EVALUATION_SHARE
            epochs = max(session.epochs, self._epochs)  # a short round runs through the whole schedule
            current = self._schedule.at(session.progress, epochs, trainer.batch_size, share)
            self._apply(current)
            for batch in split_batch(next(source), math.ceil(trainer.batch_size / current.steps_per_batch)):
                samples = len(batch["img"])
                yield batch
                session.step(samples)
                self._results.note_step()
                losses.append(trainer.loss.detach() / samples)
            if now - reported >= REPORT_SECONDS or session.done:
                self.metrics = {**self.metrics, "loss": float(torch.stack(losses).float().mean())}
                session.record({"loss": self.metrics["loss"]})
                losses, reported, share = [], now, session.share
        if trainer.ema.updates:  # with no step taken, the model stays as it is to the bit
            self._adapter.adopt_ema()

    def evaluate(self) -> dict[str, float]:
        """Scores the EMA, which is a copy, so the trained model stays unfused and writable."""
        scores = self._score_ema().metrics
        self.metrics = {**self.metrics, **scores}
        return scores

    def evaluate_live_model(self, earlier_classes: tuple[str, ...] | None) -> Evaluation:
        """For a version, which the node has put in the live model."""
        self._adapter.reset_ema()
        trainer, ema = self.trainer, self.trainer.ema.ema
        if earlier_classes is None or set(earlier_classes) >= set(trainer.classes):
            return Evaluation(self._score_ema())
        earlier = set(earlier_classes)
        labels = {label for label, name in enumerate(trainer.classes) if name in earlier}
        images = showing(trainer.images.val, labels)
        if not images:
            return Evaluation(Figures())
        loader = plain_loader(ema, images, trainer.classes, trainer.args, may_vanish=trainer.may_vanish)
        with predicting_only(ema, labels):
            figures = score(ema, trainer.classes, loader, trainer.args)[0]
        counts = {name: each for name, each in figures.classes.items() if name in earlier}
        return Evaluation(Figures(figures.metrics, figures.samples, counts))

    def draw_plots(self) -> None:
        """Of the version in the live model. No picture is worth a run's result."""
        try:
            self._adapter.reset_ema()
            self._score_ema(self._session.folder.path)
            self._results.draw()
        except Exception as error:
            self._session.log.warning("plots not drawn", detail=f"{type(error).__name__}: {error}")

    def _score_ema(self, plots: Path | None = None) -> Figures:
        trainer = self.trainer
        figures = score(
            trainer.ema.ema, trainer.classes, trainer.test_loader, trainer.args, plots, self._add_row
        )[0]
        return replace(figures, seen=trainer.images.seen)

    def _add_row(self, validated: dict[str, Any]) -> None:
        try:
            self._results.add_row(validated)
        except OSError as error:
            self._session.log.warning(
                "metrics not saved", detail=f"Cannot write results.csv: {error.strerror}."
            )

    def _apply(self, current: StepSettings) -> None:
        trainer, args = self.trainer, self.trainer.args
        trainer.accumulate = current.batches_per_step
        self._session.set_step_gain(current.step_gain)
        if not trainer.ema.updates:  # at the start, or the model has been replaced
            trainer.warm_up_steps_left = _REJOIN_WARM_UP_STEPS - 1 if self._session.progress > 0.01 else 0
        settled = 1 - trainer.warm_up_steps_left / _REJOIN_WARM_UP_STEPS
        gain = ordered_gain(
            self._session.lr, [group["initial_lr"] for group in trainer.optimizer.param_groups]
        )
        for index, group in enumerate(trainer.optimizer.param_groups):
            biases = group["param_group"] == "bias" if "param_group" in group else index == 0
            cold = args.warmup_bias_lr if biases else 0.0
            group["lr"] = settled * lerp(cold, group["initial_lr"] * gain * current.rate, current.warmth)
            if "momentum" in group:
                group["momentum"] = lerp(args.warmup_momentum, args.momentum, current.warmth)
        trainer.train_loader.use_mosaic(current.mosaic, args)
        if current.epoch != self._epoch:
            self._epoch = current.epoch
            self._session.log.debug("epoch", **dataclasses.asdict(current))
        criterion: Any = getattr(trainer.model, "criterion", None)
        if hasattr(criterion, "update"):  # a model with two heads shifts its loss from one to the other
            criterion.updates = current.epoch - 1
            criterion.update()


def split_batch(batch: dict[str, Any], most: int) -> Batches:
    """Splits a batch into even parts of at most `most` images, each with its boxes."""
    images, owners = len(batch["img"]), batch["batch_idx"]
    count = math.ceil(images / most)
    for index in range(count):
        start, end = images * index // count, images * (index + 1) // count
        ours = (start <= owners) & (owners < end)
        boxes = {key: batch[key][ours] for key in ("cls", "bboxes")}
        maps = {key: batch[key][start:end] for key in ("img", "masks", "sem_masks") if key in batch}
        yield {**maps, **boxes, "batch_idx": owners[ours] - start}
