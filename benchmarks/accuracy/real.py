"""A trial with real processes on hosts of their own, to confirm what virtual time shows."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from statistics import mean
from typing import Any

from benchmarks.accuracy.costs import Costs
from benchmarks.accuracy.trials import Score, Trial
from benchmarks.crew import start_crew

_CPU_SECONDS = {
    "mlp": 0.005,
    "batchnorm": 0.028,
}  # for a step with its part of an exchange, and some to spare


@dataclass(frozen=True)
class RealJob:
    trial: dict[str, Any]
    stretch: float  # of every time, so that the nodes' steps fit on this machine's cores
    costs: dict[str, Any]


def run_real(trial: Trial, costs: Costs) -> Score:
    load = _CPU_SECONDS[trial.model] / trial.step_seconds * sum(trial.speeds) / max(trial.speeds)
    job = RealJob(asdict(trial), max(load / len(os.sched_getaffinity(0)), 1), asdict(costs))
    label, mbit = f"accuracy {trial.model} {trial.split} {trial.optimizer}", trial.mbit / job.stretch
    with start_crew(
        "accuracy_gossipfl", job, label=label, size=len(trial.speeds), mbit=mbit, pinned=False
    ) as crew:
        nodes = crew.replies()
        return Score(
            final=min(node["final"] for node in nodes),
            worst_node=min(node["own"] for node in nodes),
            seconds=max(node["seconds"] for node in nodes) / job.stretch,
            bytes_per_node=crew.bytes_sent() / len(nodes),
            steps_per_exchange=mean(node["steps"] for node in nodes) / mean(n["exchanges"] for n in nodes),
        )
