"""The trainer's loss and scores: in our row, in metrics.csv and in curves.svg."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Callable, Mapping

from gossipfl.node.members.fleet import Fleet
from gossipfl.node.runtime import Runtime
from gossipfl.observe import event_file, plot
from gossipfl.observe.metrics import append_row, thin_out
from gossipfl.protocol.records import MAX_METRICS, MAX_TEXT, State
from gossipfl.store.checkpoints import Totals
from gossipfl.store.folder import StateFolder

_QUIET_SECONDS = 30.0


class MetricsRecorder:
    """Owns the latest value of each metric."""

    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        folder: StateFolder,
        totals: Callable[[], Totals],
        *,
        tensorboard: bool = False,
    ) -> None:
        self.loss_invalid = False
        self._events = folder.events if tensorboard else None
        self.latest: dict[str, float] = {}
        self._runtime, self._fleet, self._totals = runtime, fleet, totals
        self._table, self._curves = folder.metrics, folder.curves
        self._recorded_at = runtime.now()

    def record(self, metrics: Mapping[str, float]) -> None:
        self.loss_invalid = not abs(metrics["loss"]) < 1e300 if "loss" in metrics else self.loss_invalid
        stale = {name[:MAX_TEXT] for name in metrics}
        # Peers would refuse our whole row over one value that is not a number.
        metrics = {name[:MAX_TEXT]: value for name, value in metrics.items() if abs(value) < 1e300}
        latest = {**self.latest, **metrics}
        self.latest = dict(
            [item for item in latest.items() if item[0] not in stale - metrics.keys()][:MAX_METRICS]
        )
        self._recorded_at = self._runtime.now()
        me, totals = self._fleet.refresh(), self._totals()
        counts = {**vars(totals), "progress": me.progress, "peers": len(self._fleet.roster().peers)}
        try:
            append_row(self._table, counts, metrics)
            if self._events:
                event_file.append(
                    self._events, me.id, totals.samples_trained, {"progress": me.progress, **metrics}
                )
        except OSError as error:
            self._runtime.warn_once(
                "metrics not saved", f"Cannot write {error.filename or self._table}: {error.strerror}."
            )

    async def record_if_quiet(self) -> None:
        """A user's own loop may record nothing, but its progress and traffic still go in metrics.csv."""
        await asyncio.sleep(_QUIET_SECONDS / 4)
        if (
            self._fleet.me.state is State.TRAINING
            and self._runtime.now() - self._recorded_at > _QUIET_SECONDS
        ):
            self.record({})

    def thin_out(self) -> None:
        with contextlib.suppress(OSError):  # the next row that cannot be written says so
            thin_out(self._table)

    async def draw_curves(self) -> None:
        try:
            await self._runtime.offload(plot.draw_curves, self._table)
        except FileNotFoundError:
            pass
        except OSError as error:
            self._runtime.warn_once("curves not saved", f"Cannot write {self._curves}: {error.strerror}.")
