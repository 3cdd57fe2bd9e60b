"""What an exchange really costs on this machine, for the virtual clock to charge."""

from __future__ import annotations

import itertools
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import gossipfl
from benchmarks.accuracy.trials import Learner, Trial
from benchmarks.faults.programs import module_command
from gossipfl.protocol.link_times import LinkTimes
from gossipfl.store.keys import new_key
from testbed.namespaces import Lan
from testbed.processes import NodeProcess

_SECONDS = 6
_IN_A_ROW = 16  # exchanges of one kind


@dataclass(frozen=True)
class Cost:
    """One side's CPU seconds for one exchange."""

    trainer: float
    loop: float


@dataclass(frozen=True)
class Costs:
    low_rank: Cost
    dense: Cost


def measure_costs(model: str, optimizer: str, data: str) -> Costs:
    """From two real nodes on separate hosts."""
    command = module_command("benchmarks.accuracy.costs", model, optimizer, data)
    options = {"key": new_key().text, "wait_for": 2, "log_level": "debug"}
    with tempfile.TemporaryDirectory() as folder, Lan() as lan:
        nodes = [
            NodeProcess(Path(folder) / name, [*command, name], lan.add_host(), **options) for name in "01"
        ]
        for node in nodes:
            node.result()

        def cost(*, dense: bool) -> Cost:
            # The last ones are the closing exchanges, which find the caches warm.
            events = [e for node in nodes for e in node.events("exchanged")[1:-8] if e["dense"] == dense]
            return Cost(
                statistics.mean(event["trainer_seconds"] for event in events),
                statistics.median(event["cpu_seconds"] - event["trainer_seconds"] for event in events),
            )

        return Costs(cost(dense=False), cost(dense=True))


def _train(model: str, optimizer: str, data: str, node: str) -> None:
    learner = Learner(Trial(model, "classes:2", optimizer, 1, data=data), int(node))
    kinds = itertools.cycle([False] * _IN_A_ROW + [True] * _IN_A_ROW)
    with mock.patch.object(LinkTimes, "dense_due", lambda *_: next(kinds)), gossipfl.join(
        learner.model, learner.optimizer, samples=learner.samples
    ) as member:
        deadline = time.monotonic() + _SECONDS
        while time.monotonic() < deadline:
            member.step(learner.step(0.5))


if __name__ == "__main__":
    _train(*sys.argv[1:])
