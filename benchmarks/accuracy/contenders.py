"""Running one trial with one contender, in a worker process."""

from __future__ import annotations

import torch

from benchmarks.accuracy.costs import Costs
from benchmarks.accuracy.fedavg import run_fedavg
from benchmarks.accuracy.gossip import run_gossip
from benchmarks.accuracy.trials import Score, Trial

FEDAVG_ROUNDS = {"every 20 steps": 20, "every epoch": None}


def score(job: tuple[Trial, str, Costs]) -> Score:
    trial, contender, costs = job
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    if contender == "gossipfl":
        return run_gossip(trial, costs.step_seconds, costs.exchange_seconds)
    return run_fedavg(trial, FEDAVG_ROUNDS[contender], costs.step_seconds)
