"""Plays one schedule."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import random
import re
import secrets
import struct
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator
from unittest import mock

from gossipfl.net.transport import DEFAULT_PORT, Endpoint
from gossipfl.node.exchange import dialling
from gossipfl.node.exchange.mixes import Mixes
from gossipfl.node.model import saving, state
from gossipfl.node.model.rounds import Rounds
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol import finish, members
from gossipfl.protocol.records import State
from gossipfl.weights import layout, packing
from testbed.shapes import SHAPES
from testbed.simulator.invariants import Invariants
from testbed.simulator.learner import Learner
from testbed.simulator.network import End, Network
from testbed.simulator.process import Process
from testbed.simulator.schedule import Device, Fault, Schedule
from testbed.virtual_loop import OWNER, StuckError, VirtualLoop

_FINISH_TIMEOUT = 120.0
MAX_SECONDS = 240.0
_SLOW_BYTES_PER_SECOND = 10_000
_FOLDER_NAME = re.compile(rb"simulated-\w*")  # it is random, and a warning in a row may quote it
_TRAP_SECONDS = 3.0  # a fault waits this long for its step
# A slow board, so that a run has tens of exchanges rather than thousands.
_EXCHANGE_SECONDS, _JOB_SECONDS = 0.04, 0.6
_COARSE = (
    (dialling, "BUSY_SECONDS", 0.4),
    (dialling, "IDLE_SECONDS", 0.5),
)


@dataclass(frozen=True)
class Outcome:
    broken: dict[str, str]
    digest: str  # of every message and event, with its time
    results: str  # the start of each hash that a node ended with
    checked: Counter[str]
    events: Counter[str]
    seconds: float


@contextlib.contextmanager
def scratch(*patches: tuple[Any, str, Any]) -> Iterator[Path]:
    """A folder for simulated nodes, in memory if it can be. They retry less often, to save time."""
    with contextlib.ExitStack() as stack:
        rng = random.Random(0)
        seeded = (secrets, "token_hex", lambda size: f"{rng.getrandbits(8 * size):0{2 * size}x}")
        for patch in ((os, "fsync", lambda _: None), seeded, *_COARSE, *patches):
            stack.enter_context(mock.patch.object(*patch))
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        yield Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="simulated-", dir=in_memory)))


def play(schedule: Schedule, *, verbose: bool = False) -> Outcome:
    patches: list[tuple[Any, str, Any]] = [
        (saving, "MIN_SAVE_SECONDS", 3.0),
        (state, "MIN_CAPTURE_SECONDS", 1.6),
        (finish, "EXCHANGES_PER_NEIGHBOUR", 1),
    ]
    patches += [(packing, "PART_BLOCKS", 12 if schedule.matrix else 1)] * schedule.parts
    patches += [(layout.Layout, "small", False)] * schedule.large_model
    patches += [(members, "MAX_SMALL_ROWS", 1)] * schedule.large_fleet
    loop = VirtualLoop()
    with scratch(*patches) as folder, _World(schedule, folder, loop, verbose).watching() as world:
        try:
            loop.run_until_complete(world.run())
        except StuckError as error:
            world.invariants.require("no deadlock", False, str(error))
    for report in loop.unhandled:
        world.crashed(report["exception"])
    invariants = world.invariants
    results = " ".join(sorted({each.result.sha256[:16] for each in invariants.learners if each.result}))
    trace = world.trace.hexdigest()
    return Outcome(invariants.broken, trace, results, invariants.checked, world.events, loop.time())


class _TracedProcess(Process):
    trace: Any

    def sent(self, end: End, data: bytes) -> None:
        super().sent(end, data)
        self.trace.update(struct.pack("d", self.network.loop.time()) + _FOLDER_NAME.sub(b"", data))


class _World:
    def __init__(self, schedule: Schedule, folder: Path, loop: VirtualLoop, verbose: bool) -> None:
        self.invariants = Invariants(schedule)
        self.trace = hashlib.sha256()
        self.events: Counter[str] = Counter()
        self._schedule, self._folder, self._loop, self._verbose = schedule, folder, loop, verbose
        self._rng = random.Random(schedule.seed)
        self._on: dict[str, Learner] = {}  # the latest on each host
        self._closing: list[asyncio.Future[None]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[_World]:
        """Shows the invariants each mix, and the first attempt to publish."""
        mix, hand_over, publish, invariants = Mixes.mix, Mixes._hand_over, Rounds.publish, self.invariants

        def learner() -> Learner:
            return next(each for each in invariants.learners if each.process is OWNER.get())

        def watched_mix(mixes: Any, talk: Any) -> Any:
            return learner().watch_mix(mix(mixes, talk), talk)

        def watched_hand_over(mixes: Any, talk: Any, *outcome: Any) -> None:
            learner().expect_pull(talk)
            hand_over(mixes, talk, *outcome)

        def watched_publish(model: Any) -> Any:
            invariants.first_result_at = min(invariants.first_result_at, self._loop.time())
            return publish(model)

        watching_mixes = mock.patch.multiple(Mixes, mix=watched_mix, _hand_over=watched_hand_over)
        with watching_mixes, mock.patch.object(Rounds, "publish", watched_publish):
            yield self

    async def run(self) -> None:
        schedule, loop = self._schedule, self._loop
        self._network = Network(schedule.seed, schedule.delay, schedule.loss)
        if schedule.shape:
            self._network.links = SHAPES[schedule.shape]([device.host for device in schedule.devices])
        self._network.slow = {schedule.slow_host: _SLOW_BYTES_PER_SECOND}
        loop.offload_seconds = lambda: self._rng.choice((0.001, 0.05, 0.3))
        await asyncio.gather(*map(self._arrive, schedule.devices), *map(self._befall, schedule.faults))
        while not self._over() and loop.time() < MAX_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        running = [each for each in self._on.values() if each.process.running]
        states = {each.device.host: each.process.me.state.value for each in running}
        stuck = [each for each in running if not (schedule.stay and each.result)]
        self.invariants.require("no deadlock", not stuck, f"after {MAX_SECONDS:g} s: {states}")
        self.invariants.ended()
        for learner in running:
            self._end(learner.process)
        await asyncio.gather(*self._closing)

    def crashed(self, error: BaseException) -> None:
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        self.invariants.require("no internal error", False, text)

    def _over(self) -> bool:
        running = [each for each in self._on.values() if each.process.running]
        rows = [each.process.me for each in running]
        agreed = all(me.state is State.FINISHED and me.result == running[0].result for me in rows)
        return not running or (self._schedule.stay and agreed and len({e.result for e in running}) == 1)

    async def _arrive(self, device: Device) -> None:
        await asyncio.sleep(device.starts)
        self._start(device)

    def _start(self, device: Device) -> None:
        schedule = self._schedule
        hosts = [each.host for each in schedule.devices if each is not device and not schedule.mdns]
        known = [host for host in hosts if host in ("n0", "n1") or schedule.shape]
        options = NodeOptions(
            no_mdns=not schedule.mdns,
            peer=tuple(Endpoint(host, DEFAULT_PORT) for host in known),
            wait_for=len(schedule.devices) if schedule.steady else 1,
            bits=schedule.bits,
            robust=schedule.robust,
            stay=schedule.stay,
            finish_timeout=_FINISH_TIMEOUT,
        )
        process = _TracedProcess(
            self._network,
            options,
            self._folder / device.host,
            self._rng.getrandbits(64),
            self._logged,
            exchange_seconds=_EXCHANGE_SECONDS,
            job_seconds=_JOB_SECONDS,
        )
        process.trace = self.trace
        learner = self._on[device.host] = Learner(process, device, schedule, self.invariants)
        self._note(device.host, "starts", {"id": process.id})
        process.launch(learner.run()).add_done_callback(lambda task: self._exited(process, task))

    def _exited(self, process: Process, task: asyncio.Future[None]) -> None:
        if not task.cancelled() and task.exception():
            self.crashed(task.exception())
        self._note(process.node, "ends", {"result": process.me.result})
        self._end(process)

    def _end(self, process: Process, *, power_cut: bool = False) -> None:
        if process.running:
            self._closing.append(process.kill(power_cut=power_cut))

    async def _befall(self, fault: Fault) -> None:
        await asyncio.sleep(fault.at)
        learner, began = self._on.get(fault.hosts[0]), self._loop.create_future()

        def begin() -> None:
            if not began.done():
                began.set_result(self._begin(fault, learner))

        if learner and fault.step is not None:
            learner.process.trap(fault.step, begin)
            await asyncio.wait([began], timeout=_TRAP_SECONDS)
        begin()
        await asyncio.sleep(fault.seconds)
        undo = began.result()
        if undo:
            self._note(fault.hosts[0], f"{fault.kind} is over", {})
            undo()
            if (
                fault.kind in ("partition", "suspend", "resets")
                or not self._schedule.mdns
                or self._schedule.shape
            ):
                self.invariants.disturbed_until = self._loop.time()

    def _begin(self, fault: Fault, learner: Learner | None) -> Any:
        """Returns what ends the fault, if anything has to."""
        network = self._network
        if fault.kind not in ("partition", "one way", "resets") and not (learner and learner.process.running):
            return None
        self._note(fault.hosts[0], fault.kind, {"hosts": fault.hosts})
        if fault.kind == "partition":
            network.cuts.append(frozenset(fault.hosts))
            return lambda: self._heal(frozenset(fault.hosts))
        if fault.kind == "one way":
            network.one_way.append(fault.hosts)
            return lambda: network.one_way.remove(fault.hosts)
        if fault.kind == "resets":
            network.resets = 0.15
            return lambda: setattr(network, "resets", 0.0)
        if fault.kind == "suspend":
            learner.process.suspend()
            return learner.process.resume
        if fault.kind == "diverge":
            return learner.spoil(fault.factor)
        if fault.kind == "away":
            return setattr(learner, "away_seconds", fault.seconds)
        self._end(learner.process, power_cut=fault.kind == "power cut")
        return lambda: self._start(learner.device)

    def _heal(self, side: frozenset[str]) -> None:
        """Nodes that came up apart depend on mDNS to ask again."""
        self._network.cuts.remove(side)
        for process in list(self._network.nodes.values()):
            self._loop.call_later(self._rng.uniform(0, 2), process.browse)

    def _logged(self, process: Process, level: str, event: str, fields: dict[str, Any]) -> None:
        self._note(process.node, event, fields)
        if "exc_info" in fields:
            self.crashed(fields["exc_info"])
        self.invariants.logged(process.node, level, event, fields)

    def _note(self, host: str, event: str, fields: dict[str, Any]) -> None:
        self.events[event] += 1
        self.trace.update(
            struct.pack("d", self._loop.time()) + f"{host} {event} {fields.get('peer')}".encode()
        )
        if self._verbose:
            print(f"{self._loop.time():8.3f} {host} {event}", *(f"{k}={v}" for k, v in fields.items()))
