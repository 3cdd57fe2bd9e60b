"""A trial with real processes on hosts of their own, to confirm what virtual time shows."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from statistics import mean
from typing import Any

from benchmarks.accuracy.trials import MBIT, Score, Trial
from benchmarks.crew import start_crew


@dataclass(frozen=True)
class RealJob:
    trial: dict[str, Any]
    core_share: float  # of the fastest nodes, when all of them run at once


def run_real(trial: Trial) -> Score:
    load = sum(trial.speeds) / max(trial.speeds)
    job = RealJob(asdict(trial), min(len(os.sched_getaffinity(0)) / load, 1))
    label = f"accuracy {trial.model} {trial.split} {trial.optimizer}"
    with start_crew(
        "accuracy_gossipfl", job, label=label, size=len(trial.speeds), mbit=MBIT, pinned=False
    ) as crew:
        nodes = crew.replies()
        return Score(
            final=min(node["final"] for node in nodes),
            worst_node=min(node["own"] for node in nodes),
            seconds=max(node["seconds"] for node in nodes) * job.core_share,
            bytes_per_node=crew.bytes_sent() / len(nodes),
            steps_per_exchange=mean(node["steps"] for node in nodes) / mean(n["exchanges"] for n in nodes),
        )
