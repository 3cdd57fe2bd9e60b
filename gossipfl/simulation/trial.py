"""One task trained three ways: by a fleet, by each of its nodes alone, and on the pooled data."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, Sequence

from gossipfl.net.interfaces import LOOPBACK
from gossipfl.options.definitions import TaskOptions
from gossipfl.simulation.processes import Event, Plan, Processes
from gossipfl.store.keys import new_key

POOLED = "pooled"

Metrics = Dict[str, float]
ShowProgress = Callable[[str, float], None]  # what is being trained, and the share of it that is done


@dataclass(frozen=True)
class Scores:
    """Each model's metrics, all on the same samples. A node with no data has none."""

    fleet: Metrics
    alone: list[Metrics]
    pooled: Metrics
    held_out: bool  # False if samples that were trained on have been scored
    warnings: list[str]


class Trial:
    """Makes the plans of one task's runs, and carries them out."""

    def __init__(self, folder: Path, names: Sequence[str], task: TaskOptions, task_file: Path | None) -> None:
        self.names, self.fleet_name, self.key = names, f"simulation-{secrets.token_hex(4)}", new_key().text
        self._at_once = min(os.cpu_count() or 1, len(names) + 1)
        self.processes = Processes(folder, max((os.cpu_count() or 1) // len(names), 1))
        self._folder, self._task, self._task_file = folder, asdict(task), str(task_file or "")

    def plan(self, name: str, *, step_seconds: float = 0.0, **options: Any) -> Plan:
        """Of a node of the fleet. It stays, for any that is restarted, until it is killed."""
        node = {"name": self.fleet_name, "key": self.key, "interface": LOOPBACK, "port": 0, "stay": True}
        node.update({"node": name, "project": self._folder / name, **options})
        shard = f"{self.names.index(name)}/{len(self.names)}" if name in self.names else None
        task = {**self._task, "shard": shard, "split": shard and self._task["split"]}
        return Plan(node, task, self._task_file, step_seconds)

    def run_fleet(self, show: ShowProgress, **options: Any) -> Metrics:
        for name in self.names:
            self.processes.start(name, self.plan(name, wait_for=len(self.names), **options))
        results: dict[str, Event] = {}
        while len(results) < len(self.names) or len({each.text for each in results.values()}) > 1:
            name, event = self.processes.next_event(None)
            show("The fleet", event.progress)
            if event.kind == "finished":
                results[name] = event
        self.processes.close()
        return results[self.names[0]].metrics

    def run_apart(self, names: Sequence[str], show: ShowProgress) -> list[Metrics]:
        """Each by itself: nodes, or POOLED."""
        results: dict[str, Metrics] = {}
        waiting, progress = list(names), dict.fromkeys(names, 0.0)
        while len(results) < len(names):
            while waiting and len(names) - len(waiting) - len(results) < self._at_once:
                name = waiting.pop()
                plan = self.plan(name, no_mdns=True, project=self._folder / "apart" / name)
                self.processes.start(f"{name} alone", plan)
            process, event = self.processes.next_event(None)
            name = process[: -len(" alone")]
            progress[name] = event.progress
            show("For comparison", sum(progress.values()) / len(names))
            if event.kind == "finished":
                results[name] = event.metrics
                self.processes.kill(process)
        return [results[name] for name in names]


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gossipfl-simulation-") as folder:
        yield Path(folder)


def simulate(
    nodes: int, task: TaskOptions, task_file: Path | None, show: ShowProgress, **options: Any
) -> Scores:
    """`options` are for the fleet's nodes."""
    names = [f"node-{index}" for index in range(nodes)]
    with temporary_folder() as folder:
        trial = Trial(folder, names, task, task_file)
        with contextlib.closing(trial.processes):
            fleet = trial.run_fleet(show, **options)
            *alone, pooled = trial.run_apart([*names, POOLED], show)
    return Scores(fleet, alone, pooled, not trial.processes.seen, list(trial.processes.warnings))
