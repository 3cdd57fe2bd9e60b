"""Running one trial with one contender, in a worker process."""

from __future__ import annotations

import math
from unittest import mock

import torch

from benchmarks.accuracy.costs import Costs
from benchmarks.accuracy.fedavg import run_fedavg, run_pooled
from benchmarks.accuracy.gossip import run_gossip
from benchmarks.accuracy.trials import Score, Trial
from gossipfl.learning.tuning import Tuning
from gossipfl.protocol.link_times import LinkTimes

BASELINES = ("FedAvg", "FedAvg-with-gains", "pooled")
# The default rule with one mechanism switched off; None is plain averaging, with all of them off.
_TUNINGS = {
    "trend": Tuning(max_trend=0),
    "batch-norm": Tuning(hold_from=math.inf),
    "moments": Tuning(moments_every=math.inf),
    "tail": Tuning(tail_share=0),
    "haste": Tuning(max_haste=1),
    "influence": Tuning(max_speed_lead=math.inf),
    "all": None,
}
ABLATIONS = (*_TUNINGS, "waiting", "low-rank")


def score(job: tuple[Trial, str, Costs]) -> Score:
    trial, contender, costs = job
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    if contender == "pooled":
        return run_pooled(trial)
    if contender in BASELINES:
        return run_fedavg(trial, gains=contender != "FedAvg")
    without = contender.partition("without ")[2]
    dense_due = (lambda *_: True) if without == "low-rank" else LinkTimes.dense_due
    with mock.patch.object(LinkTimes, "dense_due", dense_due):
        waits = trial.budget and without != "waiting"
        return run_gossip(trial, _TUNINGS.get(without, Tuning()), costs, waits=waits)
