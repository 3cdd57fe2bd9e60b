"""The baselines: FedAvg with a server that costs no time, and one learner with all the data."""

from __future__ import annotations

import math
from typing import Iterable, Sequence

import torch

from benchmarks.accuracy.trials import Learner, Score, Trial

ROUND_STEPS = 20
_SERVER_MOMENTUM = 0.5
_HOLD_FROM = 0.6


def run_pooled(trial: Trial) -> Score:
    learner = Learner(trial, None)
    steps = math.ceil(trial.epochs * learner.samples / trial.batch)
    for step in range(steps):
        learner.step(step / steps)
    accuracy = learner.accuracy()
    return Score(accuracy, accuracy, steps * trial.step_seconds, 0, 0)


def run_fedavg(trial: Trial, *, gains: bool) -> Score:
    """Every client takes 20 steps, and then all take the weighted mean. They keep their optimizer's state.

    With `gains`, the server also does what gossipfl does beside averaging: it has a momentum, averages Adam's
    second moments, and holds BatchNorm late in the run.
    """
    clients = [Learner(trial, node) for node in range(len(trial.speeds))]
    total = sum(client.samples for client in clients)
    shares = [client.samples / total for client in clients]
    round_samples = sum(ROUND_STEPS * min(trial.batch, client.samples) for client in clients)
    rounds = math.ceil(trial.epochs * total / round_samples)
    last_mean, half_way = [each.detach().clone() for each in clients[0].model.parameters()], 0.0
    for done in range(rounds):
        for client in clients:
            if gains and trial.budget and done >= _HOLD_FROM * rounds:
                client.model.eval()  # these models have no dropout
            for step in range(ROUND_STEPS):
                client.step((done + step / ROUND_STEPS) / rounds)
        _average([client.model.state_dict().values() for client in clients], shares)
        if done + 1 == rounds // 2:
            half_way = clients[0].accuracy()
        if gains and done + 1 < rounds:
            _add_momentum(clients, last_mean)
            if trial.optimizer == "adamw":
                states = (client.optimizer.state.values() for client in clients)
                _average([[each["exp_avg_sq"] for each in state] for state in states], shares)
    # Each client sends its model and the server sends one back.
    round_bytes = 2 * sum(4 * tensor.numel() for tensor in clients[0].model.state_dict().values())
    seconds = rounds * ROUND_STEPS * trial.step_seconds * max(trial.speeds) / min(trial.speeds)
    accuracy = clients[0].accuracy()
    return Score(accuracy, accuracy, seconds, rounds * round_bytes, ROUND_STEPS, half_way)


@torch.no_grad()
def _average(tensors_by_client: Sequence[Iterable[torch.Tensor]], shares: Sequence[float]) -> None:
    for copies in zip(*tensors_by_client):
        if copies[0].is_floating_point():
            average = sum(copy * share for copy, share in zip(copies, shares))
            for copy in copies:
                copy.copy_(average)


@torch.no_grad()
def _add_momentum(clients: Sequence[Learner], last_mean: Sequence[torch.Tensor]) -> None:
    for last, *copies in zip(last_mean, *(client.model.parameters() for client in clients)):
        movement = copies[0] - last
        last.copy_(copies[0])
        for copy in copies:
            copy.add_(movement, alpha=_SERVER_MOMENTUM)
