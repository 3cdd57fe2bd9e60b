"""The demo's script: four nodes that each see a few digits; one is killed and one joins late."""

from __future__ import annotations

import contextlib
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Callable, Iterator

from gossipfl.data.digits import load_digits, write_digits
from gossipfl.data.split import Split, partition
from gossipfl.errors import GossipError
from gossipfl.net.interfaces import LOOPBACK
from gossipfl.net.loop_thread import LoopThread
from gossipfl.observe.logs import make_log
from gossipfl.options.definitions import NodeOptions, TaskOptions
from gossipfl.remote.dashboard import serve_dashboard
from gossipfl.remote.observer import Observer
from gossipfl.simulation.processes import Event
from gossipfl.simulation.trial import ShowProgress, Trial, temporary_folder

_NODES = ("ash", "birch", "cedar", "damson")
_KILLED, _LATE = _NODES[0], _NODES[-1]
_SPLIT = "classes:4"
_STEP_SECONDS = 0.02
_LATE_AT, _KILL_AT = 0.1, 0.3  # of the fleet's progress
_SILENCE_SECONDS = 300.0


@dataclass(frozen=True)
class NodeResult:
    """One node's accuracy when it trains alone, and in the fleet."""

    node: str
    digits: tuple[str, ...]
    note: str
    alone: float
    together: float
    model_sha256: str


def run_demo(say: Callable[[str], None], show: ShowProgress) -> list[NodeResult]:
    with temporary_folder() as folder, contextlib.ExitStack() as stack:
        write_digits(folder / "digits")
        task = TaskOptions(
            data=folder / "digits", model="mlp", epochs=70, batch=32, lr=0.1, device="cpu", split=_SPLIT
        )
        trial = Trial(folder, _NODES, task, None)
        stack.callback(trial.processes.close)
        options = NodeOptions(name=trial.fleet_name, key=trial.key, interface=(LOOPBACK,))
        say(f"The dashboard is at {stack.enter_context(_dashboard(options))} until the demo ends.")
        results = _run_scenario(trial, say, show)
        say("For comparison, each node now trains alone on its own digits, for as many epochs.")
        alone = trial.run_apart(_NODES, show)
    labels, notes = load_digits()[1], {_KILLED: "killed, restarted", _LATE: "joined late"}
    return [
        NodeResult(
            node,
            tuple(map(str, sorted(set(labels[part].tolist())))),
            notes.get(node, ""),
            scores["accuracy"],
            results[node].metrics["accuracy"],
            results[node].text,
        )
        for node, part, scores in zip(_NODES, partition(labels, len(_NODES), Split.parse(_SPLIT), 0), alone)
    ]


@contextlib.contextmanager
def _dashboard(options: NodeOptions) -> Iterator[str]:
    """Yields its URL. An observer serves it, so it is up before the first node and outlives them all."""
    log = make_log("error", "text")
    url: Future[str] = Future()

    async def serve() -> None:
        async with Observer(options) as observer:
            await serve_dashboard(observer, options, log, lambda served: url.set_result(served.url))

    with contextlib.closing(LoopThread(log)) as thread:
        serving: Future[Any] = thread.start(serve())
        wait([url, serving], return_when=FIRST_COMPLETED)
        if serving.done():
            serving.result()  # raises what stopped it
        yield url.result()


def _run_scenario(trial: Trial, say: Callable[[str], None], show: ShowProgress) -> dict[str, Event]:
    def start(name: str, wait_for: int = 1) -> None:
        trial.processes.start(name, trial.plan(name, step_seconds=_STEP_SECONDS, wait_for=wait_for))

    say(f"Starting {', '.join(_NODES[:-1])} on loopback. They are given no addresses.")
    for name in _NODES[:-1]:
        start(name, wait_for=len(_NODES) - 1)
    trial.processes.prepare(_LATE)
    results: dict[str, Event] = {}
    met = late_started = killed = False
    while len(results) < len(_NODES):
        name, event = trial.processes.next_event(_SILENCE_SECONDS)
        if event.kind == "finished":
            results[name] = event
            continue
        show("The fleet", event.progress)
        if event.kind == "training" and (name == _LATE or killed):
            say(f"{name} has taken the fleet's model, and starts at {event.metrics['accuracy']:.0%}.")
        elif not met:
            met = True
            say("They have found each other by mDNS, and train.")
        if not late_started and event.progress >= _LATE_AT:
            late_started = True
            say(f"Starting {_LATE}, late.")
            start(_LATE)
        if not killed and event.progress >= _KILL_AT and event.peers >= len(_NODES) - 1:
            killed = True
            say(f"Killing {_KILLED} with SIGKILL, and starting it again. The others train on.")
            trial.processes.kill(_KILLED)
            start(_KILLED)
    if not killed:
        raise GossipError(f"This machine is too busy: the run ended before {_LATE} had started.")
    return results
