"""Plain FedAvg, with a server that costs no time: every client trains, then all take the weighted mean."""

from __future__ import annotations

import math
from statistics import mean

import torch

from benchmarks.accuracy.trials import BATCH, CURVE_POINTS, CURVE_SAMPLES, Learner, Point, Score, Trial


def run_fedavg(trial: Trial, round_steps: int | None, step_seconds: float) -> Score:
    """A round is `round_steps` steps on each client, or with None one pass over its data.

    Clients keep their optimizer state between rounds. A round lasts as long as its slowest client.
    """
    clients = [Learner(trial, node) for node in range(len(trial.speeds))]
    total = sum(client.samples for client in clients)
    budget = trial.epochs * (clients[0].samples if trial.split == "same" else total)
    steps = [round_steps or math.ceil(client.samples / BATCH) for client in clients]
    round_samples = sum(count * min(BATCH, client.samples) for count, client in zip(steps, clients))
    rounds = math.ceil(budget / round_samples)
    round_seconds = max(count * step_seconds * trial.slowness(node) for node, count in enumerate(steps))
    # Each client sends its model and the server sends one back.
    round_bytes = 2 * sum(4 * tensor.numel() for tensor in clients[0].model.state_dict().values())
    curve: list[Point] = []
    for done in range(rounds):
        for client, count in zip(clients, steps):
            for step in range(count):
                client.step((done + step / count) / rounds)
        with torch.no_grad():
            for copies in zip(*(client.model.state_dict().values() for client in clients)):
                if copies[0].is_floating_point():
                    average = sum(copy * (client.samples / total) for copy, client in zip(copies, clients))
                    for copy in copies:
                        copy.copy_(average)
        if trial.with_curve and (done + 1) * CURVE_POINTS >= (len(curve) + 1) * rounds:
            accuracy = clients[0].accuracy(CURVE_SAMPLES)
            curve.append(Point((done + 1) * round_seconds, (done + 1) * round_bytes, accuracy))
    accuracy = clients[0].accuracy()
    return Score(accuracy, accuracy, rounds * round_seconds, rounds * round_bytes, mean(steps), tuple(curve))
