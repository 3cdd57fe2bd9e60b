"""One trainer's time with the sidecar, which is one node from start to end.

A trainer can outlive its sidecar. So it is handed a *resume token* now and then, and a sidecar that it brings
one to goes on from the live model, not from an older checkpoint. On the socket, the token is "standing".
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace
from typing import Any, Callable

import numpy as np

from gossipfl.api.join import data_name
from gossipfl.api.session import Next, Session
from gossipfl.node.model.enrolment import Enrolment
from gossipfl.observe.logs import Log, printable
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol import wire
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import Count, State
from gossipfl.sidecar.connection import TrainerConnection, TrainerGoneError
from gossipfl.sidecar.messages import FEATURES, Recorded, RoundRequest
from gossipfl.sidecar.remote import RemoteMailbox, RemoteModel
from gossipfl.store import release_1
from gossipfl.store.checkpoints import Checkpoint, Totals
from gossipfl.weights import guards
from gossipfl.weights.layout import Layout
from gossipfl.weights.snapshot import Snapshot
from gossipfl.weights.tensor_bytes import Tensors

_TOKEN_SECONDS = 0.5
_CLOSING_SECONDS = 2.0  # for the trainer's next step, when the sidecar is told to stop
_ON_CPU = (
    "THIS JETSON'S GPU IS NOT USED: the model is on the CPU. Move it with model.cuda() before joining. "
    "If that fails, `gossipfl doctor --python PYTHON` names the cause."
)


@dataclass(frozen=True)
class ResumeToken:
    """What the trainer's live model holds."""

    folder: str  # its `data_id`
    provenance: Provenance
    totals: Totals
    samples: Count  # the trainer's own count, as far as it is in the above


@dataclass(frozen=True)
class _FirstToken:
    """As the release before versions wrote it. A trainer may outlive the upgrade of its sidecar."""

    folder: str
    parcel: release_1.Parcel
    totals: Totals
    samples: Count


def _read_token(data: bytes) -> ResumeToken:
    try:
        return wire.decode(data, ResumeToken)
    except ValueError:
        old = wire.decode(data, _FirstToken)
        return ResumeToken(old.folder, release_1.migrate(old.parcel), old.totals, old.samples)


def _supersedes(stored: Provenance, live: Provenance) -> bool:
    """Whether the state folder has moved on from the round that the trainer's model is in."""
    if stored.history.overrules(live.history) or live.history.overrules(stored.history):
        return stored.history.overrules(live.history)
    return (stored.lineage.round, stored.result is not None) > (live.lineage.round, False)


class SidecarSession(Session):
    """A session whose trainer is another process. Used in this order: `begin`, `train`, `end`, `close`."""

    def __init__(
        self, connection: TrainerConnection, model: RemoteModel, options: NodeOptions, log: Log
    ) -> None:
        self._remote = RemoteMailbox(connection)
        super().__init__(options, log, self._remote)
        self._connection = connection
        self._model = model
        self._uncounted = 0  # the trainer's samples that are none of this node's work
        self._under_way = False
        self._answered = 0  # the id of the last request for a round
        self._round_began = 0  # at this count of the trainer's
        self._figures: Recorded = {}  # those that have been recorded
        self.interrupt = self._remote.interrupt
        connection.when_gone(lambda reason: self.interrupt(TrainerGoneError(reason)))
        connection.send_status_from(self._status)

    def begin(self, enrolment: Enrolment) -> None:
        """Returns when the trainer has been told to train."""
        reading, tensors, token = self._model.read_first()
        if reading.under_way:  # the trainer has outlived a sidecar, so --fresh and --wait-for are spent
            self.options = replace(self.options, fresh=False, wait_for=1)
            self._uncounted = reading.samples
            if self._go_on_from(
                token, Layout(self._model.specs, enrolment.classes, base=self._model.base_hashes), tensors
            ):
                enrolment = replace(enrolment, supplied=False)
        del tensors
        self.enrol(enrolment)
        if self._model.loads and reading.under_way:  # its model was replaced, and its steps with it
            self._uncounted = self._connection.report.samples
        if self._remote.status.already_finished and self.done and not reading.under_way:
            self._connection.send(
                "say", text="This run has finished. Raise epochs, or pass fresh=True to start anew."
            )
        self._send_token()
        self._remote.run_jobs()
        self._under_way = True
        self._connection.send_status()
        self._connection.send("ready", features=FEATURES)

    def train(self) -> None:
        """Returns after the trainer's last step, in whichever round."""
        connection, noted_at, noted_steps = self._connection, time.monotonic(), 0
        while True:
            report = connection.report
            self._model.set_read_timeout(self._remote.job_timeout)
            self._remote.follow(report, report.samples - self._uncounted)
            self._record_new(report.figures)
            if report.ending == "finish":
                return
            if report.round and report.round.id > self._answered:
                self._answer(report.round)
            if time.monotonic() - noted_at > _TOKEN_SECONDS and report.steps > noted_steps:
                noted_at, noted_steps = time.monotonic(), report.steps
                self._send_token()
            connection.wait_for_news(_TOKEN_SECONDS)

    def end(self, on_released: Callable[[], object]) -> None:
        """Puts the fleet's final weights in the trainer's model and releases it. Then it may --stay."""
        connection = self._connection
        self._end_training()
        staying = self.finish(timeout=0) is not Next.EXIT
        if self._remote.status.state is State.LEFT:
            connection.send(
                "say", text="The wait for the fleet has timed out, so this model is not its final one."
            )
        connection.when_gone(None)
        connection.send_status()
        connection.send("end")
        connection.close()
        on_released()
        if staying:
            self.finish()

    def close(self, error: BaseException | None = None) -> None:
        self._connection.ignore_interrupts()
        self._model.set_read_timeout(_CLOSING_SECONDS)
        self._remote.stop_following(
            self._connection.report.samples - self._uncounted if self._under_way else 0
        )
        super().close(error)

    def warn_of_cpu(self) -> None:
        """The cause lies in the trainer's torch, which cannot be seen from here."""
        self.log.warning("training on the CPU", detail=_ON_CPU)
        self._connection.send("say", text=_ON_CPU)

    def _end_training(self) -> None:
        self._model.set_read_timeout(None)  # the trainer has nothing else to do now
        self._send_token()
        if not (self._connection.report.samples > self._round_began or self.done):
            self._connection.send(
                "say", text="No steps were taken. Call node.step(len(x)) after each optimizer step."
            )

    def _answer(self, request: RoundRequest) -> None:
        self._end_training()
        data_id = None if request.data_id is None else data_name(request.data_id)
        begun = self.next_round(request.samples, data_id, request.timeout)
        self._answered, self._round_began = request.id, self._connection.report.samples
        self._send_token()
        self._remote.run_jobs()
        self._connection.send_status()
        self._connection.send("round", begun=begun)

    def _record_new(self, figures: Recorded) -> None:
        new = {
            name: entry[1] for name, entry in figures.items() if entry[0] != self._figures.get(name, (0,))[0]
        }
        self._figures = figures
        if new:
            self.record(new)

    def _go_on_from(self, data: bytes, layout: Layout, tensors: Tensors) -> bool:
        """Puts the live model in the checkpoint's place, unless that is the better one to go on from."""
        stored = self.stored
        try:
            guards.check_model(layout, tensors)
        except guards.UnsoundError as error:
            if stored and stored.layout == layout:
                self.log.warning(
                    "rolled back", detail=f"Training diverged while the sidecar was away: {error}."
                )
                tensors.update({name: array.copy() for name, array in stored.snapshot.tensors.items()})
            return False
        try:
            token = _read_token(data)
        except ValueError:
            return False
        if stored:
            another_run = (stored.layout, self.folder.data_id) != (layout, token.folder)
            if another_run or _supersedes(stored.provenance, token.provenance):
                return False
        self.stored = Checkpoint(layout, token.provenance, token.totals, Snapshot(tensors))
        self._model.keep_live(self.stored.snapshot)
        self._uncounted = token.samples
        return True

    def _send_token(self) -> None:
        samples = self._uncounted + self.samples_trained

        def send(provenance: Provenance, totals: Totals) -> None:
            token = ResumeToken(self.folder.data_id, provenance.without_result(), totals, samples)
            self._connection.send("standing", {"standing": np.frombuffer(wire.encode(token), np.uint8)})

        self.post_provenance(send)

    def _status(self) -> dict[str, Any]:
        """In any thread. The estimate is put in terms of the trainer's own count."""
        if not self._under_way:
            return {"waiting": printable(self.waiting_for)}
        estimate = self._remote.status.estimate
        return {
            "waiting": printable(self.waiting_for),
            "peers": self.peers,
            "paused": self._remote.paused,
            "lr": self.lr,
            "max_lead": self._remote.max_lead if math.isfinite(self._remote.max_lead) else None,
            "others": estimate.others - self._uncounted,
            "budget": estimate.budget,
            "done_at": estimate.done_at + self._uncounted if math.isfinite(estimate.done_at) else None,
        }
