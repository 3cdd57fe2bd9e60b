"""One node from start to end, as its trainer sees it. Every method is called in the trainer's thread."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import random
import sys
import time
from dataclasses import replace
from enum import Enum
from types import TracebackType
from typing import Any, Callable, Coroutine, Mapping, Sequence, TypeVar

from gossipfl.api.announcer import Announcer
from gossipfl.device.cuda import Diagnosis, why_on_cpu
from gossipfl.device.idle_cores import IdleCores
from gossipfl.device.machine import this_machine
from gossipfl.device.sensors import Sensors
from gossipfl.errors import GossipError, StoppedError, UsageError
from gossipfl.net import tls
from gossipfl.net.interfaces import check_interfaces
from gossipfl.net.loop_thread import LoopThread
from gossipfl.node.host import Host
from gossipfl.node.mailbox import Mailbox
from gossipfl.node.members.recipe import Decide
from gossipfl.node.model.enrolment import Enrolment, PeerLayout
from gossipfl.node.model.resume import open_model, read_stored, reopen_model
from gossipfl.node.reports.outcome import Outcome
from gossipfl.node.run import Run
from gossipfl.node.runtime import Runtime
from gossipfl.node.sockets import Sockets
from gossipfl.observe.event_file import require_tensorboard
from gossipfl.observe.logs import Log
from gossipfl.options.definitions import NodeOptions
from gossipfl.options.resolving import fleet_key
from gossipfl.protocol.messages import TaskInfo
from gossipfl.protocol.phases import Action
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import State
from gossipfl.store import keys
from gossipfl.store.checkpoints import Totals
from gossipfl.store.folder import StateFolder

T = TypeVar("T")


class Next(Enum):
    """What a trainer does when `finish` returns."""

    TRAIN = "train"
    ENROL = "enrol"  # read the data again, adapt to `peer_layouts`, and enrol again
    EXIT = "exit"


class Session:
    """The blocking calls. It asks the event loop for everything, and knows of it only the mailbox's `Status`.

    Used in this order: perhaps `agree_on_task` and `offer_task`; `enrol`; steps and `finish`, which may ask
    for either again; `close`. An own loop may call `next_round` between steps.
    """

    _run: Run  # from `enrol` on
    _enrolment: Enrolment

    def __init__(self, options: NodeOptions, log: Log, mailbox: Mailbox | None = None) -> None:
        """Checks the options and locks the state folder. Nothing is sent yet."""
        check_interfaces(options.interface)
        if options.tensorboard:
            require_tensorboard()
        self.options = options
        self.log = log
        self.on_cpu: Diagnosis | None = None  # why, if this is a Jetson whose GPU lies idle
        self._mailbox = mailbox or Mailbox()
        self.step, self.away = self._mailbox.step, self._mailbox.away
        self.set_step_gain = self._mailbox.set_step_gain
        self._machine = this_machine()
        self._key, made = fleet_key(options, make=True)
        self.new_key = self._key if made else None
        if isinstance(self._key, keys.DeviceKey):
            self._check_device_key(self._key.name)
        self.stays = options.stay or options.watch
        self._task = TaskInfo()
        self._has_samples = self._enrolled = self._data_changed = self._standby = False
        self._host: Host | None = None
        self._cleanup = contextlib.ExitStack()
        self.folder = StateFolder(options.project / options.name)
        self._cleanup.callback(self.folder.close)
        self._until_started = self._cleanup.enter_context(contextlib.ExitStack())
        self._announcer = Announcer(options.on_version, self.folder, log)
        try:
            if options.watch and options.dashboard:
                from gossipfl.node.reports.dashboard import serving_probes  # slow to import

                self._until_started.enter_context(serving_probes(options, log))
            self.stored = read_stored(self.folder, log)
            self.stored_by_release_1 = bool(self.stored and self.stored.migrated and not options.fresh)
        except BaseException:
            self._cleanup.close()
            raise

    def __enter__(self) -> Session:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close(error)

    def agree_on_task(self, ours: TaskInfo, decide: Decide) -> TaskInfo:
        """Joins the member table, and agrees with it on a built-in task's classes and recipe."""
        self.offer_task(ours)
        return self._wait((self._host or self._start()).agree_on_task(decide))

    def offer_task(self, agreed: TaskInfo) -> None:
        """Sets the classes and recipe that newcomers are told."""
        self._task = agreed
        if self._host:
            self._call(self._host.offer_task, agreed)

    def enrol(self, enrolment: Enrolment) -> None:
        """Returns when training may begin, with the model resumed, or replaced by the fleet's."""
        if self._enrolled and self._host:
            opening = reopen_model(enrolment, self._wait(self._host.end_run()), self.folder, self.log)
        else:
            opening = open_model(
                enrolment, self.stored, self.folder, self.log, fresh=self.options.fresh, stays=self.stays
            )
        self.stored, self._has_samples = None, enrolment.samples > 0  # it is as large as the model
        self._run = self._call((self._host or self._start()).begin_run, opening)
        del opening
        if self._enrolled:
            gc.collect()  # the last run is full of cycles, and holds copies of the model
        if self._machine.jetson and enrolment.adapter.on_cpu and not self._enrolled:
            self.warn_of_cpu()
        self._enrolled, self._enrolment = True, enrolment
        self._wait(self._run.next_turn(standby=self._standby))
        self._mailbox.wait_while_paused()

    def await_supplied_weights(self, why: str) -> bool:
        """Whether the model began from supplied weights, perhaps after a wait for a peer that has some."""
        options, began = self.options, time.monotonic()
        if not self._mailbox.status.supplied:
            self.log.warning("waiting for weights", detail=f"{why} A peer that has them will pass them on.")
        while not (status := self._mailbox.status).supplied:
            patience = options.finish_timeout if status.supplier_near else options.timeout
            if time.monotonic() - began > patience and not options.watch:
                return False
            self._wait(asyncio.sleep(0.1))
        return True

    def data_changed(self) -> None:
        """Any thread may call it. `finish` returns `Next.ENROL` after the present round, or early in it."""
        self._data_changed = True
        self._pass_on_data_change()

    def finish(
        self,
        on_outcome: Callable[[Outcome], object] | None = None,
        *,
        standby: bool = False,
        timeout: float | None = None,
    ) -> Next:
        """Ends our training, and puts the fleet's current version in the live model and on disk.

        `on_outcome` is called for each result. A node that stays goes on storing them until there is more to
        do, or until Ctrl-C. With `standby` it stays, and trains again, whatever it was enrolled as.
        Staying ends with `Next.ENROL` once `timeout` seconds have passed since the call.
        """
        self._standby, left, adapter = standby, _countdown(timeout), self._enrolment.adapter
        try:
            while (turn := self._wait(self._run.next_turn(standby=standby, timeout=left()))) is Action.REPORT:
                outcome = self._wait(self._run.report())
                if outcome and self._announcer.is_news(outcome):
                    if warning := adapter.after_version(self.folder.peft):
                        self.log.warning("adapter incomplete", detail=warning)
                    if on_outcome:
                        on_outcome(outcome)
                    self._announcer.announce(outcome)
        except KeyboardInterrupt:
            stays = self.options.stay or (self.options.watch and self._enrolment.resumable)
            stays = stays and not standby and timeout is None
            if not (stays and self._announcer.has_announced and self._mailbox.status.state is State.FINISHED):
                raise
            return Next.EXIT
        if turn is Action.ENROL:  # first, so that a change during the reading counts for the next time
            self._data_changed = False
            self._pass_on_data_change()
        if turn is Action.TRAIN:
            self._mailbox.wait_while_paused()
        return Next(turn.value)

    def next_round(self, samples: int | None, data_id: str | None, timeout: float | None) -> bool:
        """Finishes the round, and states our data. None leaves a part of that as it was.

        Returns True when there is something to train, and False if there is nothing after `timeout` seconds.
        """
        left, ours = _countdown(timeout), self._enrolment
        samples, data_id = ours.samples if samples is None else samples, data_id or ours.data_id
        while True:
            changed = (samples, data_id) != (self._enrolment.samples, self._enrolment.data_id)
            if changed:
                self.data_changed()
            turn = self.finish(standby=True, timeout=left())
            if turn is Next.EXIT:
                raise GossipError(
                    "The wait for the fleet has timed out, and this node has left it. "
                    "Start it again, or raise finish_timeout."
                )
            if changed:
                self.enrol(replace(ours, samples=samples, data_id=data_id))
            if changed or turn is Next.TRAIN:
                if not self.done:
                    return True
            elif left() == 0:
                return False

    def close(self, error: BaseException | None = None) -> None:
        """Saves and leaves at once."""
        with self._cleanup:
            self._cleanup.callback(self._announcer.close, wait=error is None)
            host, self._host, mailbox = self._host, None, self._mailbox
            if host is None:
                return
            if isinstance(error, Exception) and not isinstance(error, GossipError):
                self._call(host.dump_crash, error)
            if error:
                mailbox.note_failure()
            leaving = self._thread.start(host.leave(_failure(error)))
            while not leaving.done() or mailbox.has_jobs:
                # If the model cannot even be read, as after a CUDA error, its good snapshot is saved.
                with contextlib.suppress(Exception):
                    mailbox.serve(leaving)

    def record(self, metrics: Mapping[str, float]) -> None:
        """Shows the figures to the fleet and adds a row to metrics.csv."""
        self._thread.start(_as_coroutine(self._run.record, _as_floats(metrics)))

    def post_provenance(self, job: Callable[[Provenance, Totals], object]) -> None:
        self._call(self._run.post_provenance, job)

    @property
    def samples_trained(self) -> int:
        return self._mailbox.samples

    @property
    def paused(self) -> bool:
        return self._mailbox.paused

    @property
    def pause_ordered(self) -> bool:
        return self._mailbox.status.pause_ordered

    @property
    def lr(self) -> float:
        """The peak learning rate that `gossipfl train` has set for this round, or else 0."""
        return self._mailbox.status.lr

    @property
    def skew(self) -> float:
        return self._mailbox.status.skew

    @property
    def progress(self) -> float:
        return self._mailbox.status.estimate.progress(self._mailbox.samples)

    @property
    def done(self) -> bool:
        return not self._has_samples or self._mailbox.status.estimate.done(self._mailbox.samples)

    @property
    def epochs(self) -> float:
        """The passes over the fleet's data in this round, which need not be what this node asked for."""
        return self._mailbox.status.epochs

    @property
    def share(self) -> float:
        """This node's part of the fleet's training speed."""
        status = self._mailbox.status
        speeds = [status.speed, *(peer.speed for peer in status.mixing if peer.state is not State.FINISHING)]
        return speeds[0] / sum(speeds) if all(speeds) else 1 / len(speeds)

    @property
    def trainers(self) -> int:
        """The nodes with data that we mix with, and this one."""
        return 1 + sum(peer.samples > 0 for peer in self._mailbox.status.mixing)

    @property
    def peers(self) -> list[str]:
        return sorted(peer.node for peer in self._mailbox.status.peers) if self._host else []

    @property
    def peer_layouts(self) -> Sequence[PeerLayout]:
        return self._mailbox.status.peer_layouts

    @property
    def waiting_for(self) -> str:
        return self._mailbox.status.waiting_for

    @property
    def resting(self) -> bool:
        """The round has its result, and the node waits for no peer."""
        return self._mailbox.status.state is State.FINISHED and not self.waiting_for

    def warn_of_cpu(self) -> None:
        self.on_cpu = why_on_cpu(self._machine, sys.modules["torch"])
        self.log.warning(
            "training on the CPU", detail=f"THIS JETSON'S GPU IS NOT USED: {self.on_cpu.with_fix}"
        )

    def _start(self) -> Host:
        def make() -> Host:
            runtime = Runtime(self.log, random.Random(), idle_cores=IdleCores().read)
            return Host(
                self.options,
                runtime,
                Sockets(self.options, self._key, runtime),
                self._mailbox,
                self.folder,
                self._task,
            )

        self._note_key()
        self._thread = LoopThread(self.log)
        self._cleanup.callback(self._thread.close)
        host = self._host = self._call(make)
        self._cleanup.callback(lambda: self._thread.start(host.close()).result())
        self._pass_on_data_change()
        jetson = self._machine.jetson
        self._until_started.close()
        self._wait(host.start(Sensors(self._machine.root, jetson).read if jetson else None))
        return host

    def _pass_on_data_change(self) -> None:
        if host := self._host:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._thread.start(_as_coroutine(lambda: host.note_data(changed=self._data_changed)))

    def _check_device_key(self, name: str) -> None:
        if self.options.fresh:
            raise UsageError(
                "--fresh (fresh=True) needs the fleet key, and this is a device key. "
                "Run `gossipfl train --fresh` where the fleet key is."
            )
        if self.options.node not in (None, name):
            self.log.warning("name not used", detail=f'This node is "{name}", as its device key says.')

    def _note_key(self) -> None:
        if self.new_key:
            self.log.info(
                "key made",
                path=str(keys.default_key_file()),
                detail="Other devices need it as GOSSIPFL_KEY. `gossipfl key` prints it.",
            )
        if self.folder.note_key(tls.fingerprint(self._key)) and not self.options.fresh:
            self.log.warning(
                "key changed",
                detail=f"{self.folder.shown} was last used with another key, and nodes that hold that one "
                "will refuse this node. If that is not intended, check GOSSIPFL_KEY and --key-file.",
            )

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._thread.start(work)
        try:
            return self._mailbox.serve(future)
        finally:
            future.cancel()

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self._thread.start(_as_coroutine(function, *arguments)).result()


def _failure(error: BaseException | None) -> str:
    """For the fleet's dashboards. Ctrl-C and `gossipfl stop` are no failures."""
    if not isinstance(error, Exception) or isinstance(error, StoppedError):
        return ""
    return keys.ANY_KEY.sub(
        "[key]", str(error) if isinstance(error, GossipError) else f"{type(error).__name__}: {error}"
    )


async def _as_coroutine(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def _countdown(seconds: float | None) -> Callable[[], float | None]:
    began = time.monotonic()
    return lambda: None if seconds is None else max(seconds - (time.monotonic() - began), 0)


def _as_floats(metrics: Mapping[str, float]) -> dict[str, float]:
    return {str(name): float(value) for name, value in metrics.items()}
