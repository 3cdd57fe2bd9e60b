"""Plays one calendar."""

from __future__ import annotations

import asyncio
import itertools
import random
import shutil
import traceback
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable

from gossipfl.node import host as host_module
from gossipfl.node.model import saving, state
from gossipfl.node.model.resume import read_stored
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol import finish, members, work
from gossipfl.protocol.records import State
from gossipfl.store.model_file import parse_model
from gossipfl.store.versions import VersionStore
from testbed.simulator.months.calendar import Calendar, Event
from testbed.simulator.months.invariants import Invariants, TooManyStepsError
from testbed.simulator.months.learner import Data, Learner, steps_in
from testbed.simulator.months.operator import Operator
from testbed.simulator.network import Network
from testbed.simulator.process import Process
from testbed.simulator.world import Outcome, scratch
from testbed.virtual_loop import StuckError, VirtualLoop

DAY_SECONDS = 40.0  # at most
SETTLING_SECONDS = 300.0  # after the last day
_FRESH_SECONDS = 8.0


def play(calendar: Calendar, *, verbose: bool = False) -> Outcome:
    invariants, add, loop = Invariants(calendar), VersionStore.add, VirtualLoop()

    def watched_add(store: VersionStore, version: Any, data: bytes = b"") -> None:
        add(store, version, data)
        if data:
            invariants.filed(version, data)

    patches: list[tuple[Any, str, Any]] = [
        (VersionStore, "add", watched_add),
        (saving, "MIN_SAVE_SECONDS", 3.0),
        (state, "MIN_CAPTURE_SECONDS", 1.6),
        (finish, "EXCHANGES_PER_NEIGHBOUR", 1),
        (work, "EXACT_ROUNDS", calendar.exact_rounds),
        (members, "FORGET_SECONDS", 30.0),
        (host_module, "FRESH_SECONDS", _FRESH_SECONDS),
    ]
    patches += [(members, "MAX_SMALL_ROWS", 1)] * calendar.large_fleet
    with scratch(*patches) as folder:
        world = _World(calendar, folder, loop, invariants, verbose)
        try:
            loop.run_until_complete(world.run())
        except StuckError as error:
            invariants.require("no deadlock", False, str(error))
    for report in loop.unhandled:
        world.crashed(report["exception"])
    return Outcome(invariants.broken, "", world.result, invariants.checked, world.events, loop.time())


class _World:
    def __init__(
        self, calendar: Calendar, folder: Path, loop: VirtualLoop, invariants: Invariants, verbose: bool
    ) -> None:
        self.events: Counter[str] = Counter()
        self.result = ""
        self._calendar, self._folder, self._loop, self._invariants = calendar, folder, loop, invariants
        self._verbose, self._rng, self._ids = verbose, random.Random(calendar.seed), itertools.count(1)
        self._data = {host: self._new_data() for host in calendar.hosts}
        self._first_weights = {
            host: 0 if calendar.one_start else at for at, host in enumerate(calendar.hosts)
        }
        self._on: dict[str, Learner] = {}  # the latest on each host
        self._staying: set[Process] = set()
        self._off: Counter[str] = Counter()
        self._due: dict[int, list[Callable[[], object]]] = defaultdict(list)  # by day, what ends an event
        self._closing: list[asyncio.Future[None]] = []
        self._today, self._last_day = 0, False
        self._operator = Operator(invariants)

    async def run(self) -> None:
        calendar, loop = self._calendar, self._loop
        self._network = Network(calendar.seed, calendar.delay, calendar.loss)
        loop.offload_seconds = lambda: self._rng.choice((0.001, 0.01, 0.1))
        for self._today, day in enumerate(calendar.days):
            self._note("all", "day", {"number": self._today})
            for end in self._due.pop(self._today, ()):
                end()
            for event in day.events:
                await self._befall(event)
            self._start_all()
            for event in calendar.orders[self._today] if calendar.orders else ():
                await asyncio.sleep(3 * event.choice)
                await self._order(event)
            await (self._settle(DAY_SECONDS) if day.seconds is None else asyncio.sleep(day.seconds))
        self._note("all", "last day", {})
        self._last_day = True
        for end in itertools.chain.from_iterable(self._due.values()):
            end()
        if calendar.orders:
            self._start_all()
            await asyncio.sleep(1)
            await self._order(Event("resume", calendar.hosts, 0, 0))
        settled = await self._settle(SETTLING_SECONDS)
        states = {host: each.process.me.state.value for host, each in self._on.items()}
        self._invariants.require("the fleet comes to rest", settled or self._invariants.broken, f"{states}")
        if settled:
            self._invariants.ended(list(self._on.values()))
            self._operator.ended([each.process for each in self._on.values()])
            self.result = self._on["n0"].process.me.result.sha256[:16]
        for learner in self._on.values():
            self._end(learner)
        await asyncio.gather(*self._closing)

    def crashed(self, error: BaseException) -> None:
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        name = "the fleet comes to rest" if isinstance(error, TooManyStepsError) else "no internal error"
        self._invariants.require(name, False, text)

    async def _settle(self, seconds: float) -> bool:
        """Until every node has rested for a moment. On the last day, they must also have met."""
        deadline, calm = self._loop.time() + seconds, 0
        while (
            calm < (6 if self._last_day else 2)
            and self._loop.time() < deadline
            and not self._invariants.broken
        ):
            await asyncio.sleep(0.5)
            if self._last_day:
                self._start_all()
            running = [each.process for each in self._on.values() if each.process.running]
            resting = all(each.me.state is State.FINISHED and each in self._staying for each in running)
            met = all(len(each.fleet.roster().peers) == len(running) - 1 for each in running)
            agreed = len({(each.me.lineage, each.me.result) for each in running}) <= 1
            agreed = agreed and len({each.me.last_order for each in running}) <= 1
            calm = calm + 1 if resting and ((met and agreed) or not self._last_day) else 0
        return self._loop.time() < deadline and not self._invariants.broken

    # Devices

    def _new_data(self) -> Data:
        return Data(tuple(itertools.islice(self._ids, self._rng.randint(15, 35))))

    def _running(self, host: str) -> Learner | None:
        return self._on[host] if host in self._on and self._on[host].process.running else None

    def _start_all(self) -> None:
        for host in self._data:
            if not (self._running(host) or self._off[host]):
                self._start(host)

    def _start(self, host: str, *, fresh: bool = False) -> None:
        calendar, invariants = self._calendar, self._invariants
        options = NodeOptions(
            watch=self._last_day or host not in calendar.daily,
            fresh=fresh,
            min_interval=1.0,
            keep_versions=calendar.keep_versions,
            finish_timeout=200.0,
        )
        process = Process(
            self._network,
            options,
            self._folder / host,
            self._rng.getrandbits(64),
            self._logged,
            exchange_seconds=0.02,
            job_seconds=0.2,
            device_key=calendar.device_keys,
        )
        stored = None if fresh else read_stored(process.folder, process.runtime.log)
        learner = self._on[host] = Learner(
            process,
            self._data[host],
            self._first_weights[host],
            invariants.most_steps,
            calendar.scored,
            invariants,
        )
        self._note(host, "starts", {"id": process.id, "fresh": fresh})
        task = process.launch(learner.run(stored.layout.classes if stored else ()))
        task.add_done_callback(lambda _: self._exited(learner, task))

    def _exited(self, learner: Learner, task: asyncio.Future[None]) -> None:
        if not task.cancelled() and task.exception():
            self.crashed(task.exception())
        self._end(learner)

    def _end(self, learner: Learner | None, *, power_cut: bool = False) -> None:
        if learner and learner.process.running:
            self._closing.append(learner.process.kill(power_cut=power_cut))

    async def _kill(self, host: str, *, power_cut: bool = False) -> None:
        if learner := self._running(host):
            self._invariants.killed(learner)
            self._end(learner, power_cut=power_cut)
        await asyncio.gather(*self._closing)

    def _set_data(self, host: str, data: Data) -> None:
        self._data[host] = data
        if learner := self._running(host):
            learner.on_disk = data
            learner.process.context.run(learner.process.host.note_data, changed=True)

    # Events

    async def _befall(self, event: Event) -> None:
        host, kind, invariants = event.hosts[0], event.kind, self._invariants
        data, ends = self._data[host], self._due[self._today + event.days]
        self._note(host, kind, {"hosts": event.hosts, "days": event.days})
        if kind == "add data":
            for each in event.hosts:
                more = itertools.islice(self._ids, 1 + int(6 * event.choice))
                self._set_data(
                    each, replace(self._data[each], sample_ids=(*self._data[each].sample_ids, *more)[-50:])
                )
        elif kind == "replace data":
            self._set_data(host, replace(self._new_data(), classes=data.classes))
        elif kind == "new class":
            more = (*data.sample_ids, next(self._ids))
            self._set_data(host, replace(data, sample_ids=more, classes=(*data.classes, f"c{more[-1]}")))
        elif kind == "bad labels":
            self._set_data(host, replace(self._new_data(), classes=data.classes, bad=True))
            ends.append(lambda: self._set_data(host, data))
        elif kind == "partition":
            self._cut(event.hosts, ends)
        elif kind == "old trial" and len(self._data) < 5:
            self._cut((self._add_host(self._new_data(), 0 if event.choice < 0.6 else 9),), ends)
        elif kind == "clone" and len(self._data) < 5 and (self._folder / host).exists():
            clone = self._add_host(
                data if event.choice < 0.3 else self._new_data(), self._first_weights[host]
            )
            shutil.copytree(self._folder / host, self._folder / clone)
            if event.choice > 0.7:
                self._cut((clone,), ends)
        elif kind == "rollback":
            await self._roll_back(host, event.choice)
        elif kind in ("off", "kill", "power cut", "wipe", "fresh"):
            await self._kill(host, power_cut=kind in ("off", "power cut"))
            if kind == "off":
                self._off[host] += 1
                ends.append(lambda: self._off.subtract([host]))
            elif kind == "wipe":
                invariants.wiped(self._folder / host, [each for at, each in self._on.items() if at != host])
                self._operator.wiped(host)
                shutil.rmtree(self._folder / host, ignore_errors=True)
            elif kind == "fresh" and not self._off[host]:
                await self._start_fresh(host)

    def _add_host(self, data: Data, first_weights: int) -> str:
        host = f"n{len(self._data)}"
        self._data[host], self._first_weights[host] = data, first_weights
        return host

    def _cut(self, hosts: tuple[str, ...], ends: list[Callable[[], object]]) -> None:
        def heal() -> None:
            self._network.cuts.remove(frozenset(hosts))
            for process in list(self._network.nodes.values()):
                self._loop.call_later(self._rng.uniform(0, 2), process.browse)

        self._network.cuts.append(frozenset(hosts))
        ends.append(heal)

    async def _roll_back(self, host: str, choice: float) -> None:
        learner = self._running(host)
        if not (learner and learner.process.host.run and learner.process.me.version):
            return
        process, store = learner.process, learner.process.folder.versions
        stored = [each.sha256 for each in store.versions() if store.path(each.sha256)]
        target, current = stored[int(choice * len(stored))], process.folder.model.read_bytes()
        rejected = steps_in(parse_model(current).tensors) - steps_in(parse_model(store.read(target)).tensors)
        order = process.context.copy().run(asyncio.ensure_future, self._operator.roll_back(process, target))
        if not await order:
            self._invariants.ordered(rejected, self._data.values())

    async def _order(self, event: Event) -> None:
        if learner := self._running(event.hosts[0]):
            self._note(event.hosts[0], f"order {event.kind}", {"cuts": self._network.cuts})
            self.events["order during a partition"] += bool(self._network.cuts)
            giving = self._operator.give(learner.process, event.kind, event.hosts[1])
            await learner.process.context.copy().run(asyncio.ensure_future, giving)

    async def _start_fresh(self, host: str) -> None:
        """It must replace what the running nodes that it can reach have published."""
        self._invariants.set_aside(self._folder / host)
        self._start(host, fresh=True)
        earlier = len(self._invariants.steps)
        await asyncio.sleep(3)
        seen = {member.id for member in self._on[host].process.fleet.live()}
        models = (each.process.folder.model for each in self._on.values() if each.process.id in seen)
        held = (steps_in(parse_model(path.read_bytes()).tensors) for path in models if path.exists())
        self._invariants.ordered({step for steps in held for step in steps if step < earlier}, ())

    def _logged(self, process: Process, level: str, event: str, fields: dict[str, Any]) -> None:
        self._note(process.node, event, fields)
        if "exc_info" in fields:
            self.crashed(fields["exc_info"])
        if event in ("staying", "phase changed"):
            (self._staying.add if event == "staying" else self._staying.discard)(process)
        self._invariants.logged(process, level, event, fields)
        self._operator.logged(process, event, fields)

    def _note(self, host: str, event: str, fields: dict[str, Any]) -> None:
        self.events[event] += 1
        if self._verbose:
            print(f"{self._loop.time():8.3f} {host} {event}", *(f"{k}={v}" for k, v in fields.items()))
