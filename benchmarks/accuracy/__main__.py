"""Accuracy on skewed Fashion-MNIST: gossipfl at its defaults against FedAvg with a server.

    python -m benchmarks.accuracy

Both train the same model from the same start, on the same split, samples and schedule. FedAvg averages every
20 steps and every epoch, and the better mean counts. gossipfl is the shipped node in virtual time on
100 Mbit/s links; what a step and an exchange cost is first measured between two real nodes, so it exchanges
as often as it would on this machine with a core for each node.
"""

from __future__ import annotations

import multiprocessing
import os
from dataclasses import replace
from statistics import mean

import click

from benchmarks.accuracy.contenders import FEDAVG_ROUNDS, score
from benchmarks.accuracy.costs import measure_costs
from benchmarks.accuracy.trials import Score, Trial
from benchmarks.report import announce, data_option, names_option, print_table, require_hosts, save_results

EPOCHS = 5
TRIALS = {
    "dirichlet-sgd": Trial("batchnorm", "dirichlet:0.1", "sgd", EPOCHS),
    "dirichlet-adamw": Trial("batchnorm", "dirichlet:0.1", "adamw", EPOCHS),
    "2-classes-sgd": Trial("batchnorm", "classes:2", "sgd", EPOCHS),
    "2-classes-adamw": Trial("batchnorm", "classes:2", "adamw", EPOCHS),
    "niid-bench": Trial("niid", "niid", "niid", 50, speeds=(1,) * 10),
    "speeds-1111": Trial("niid", "classes:2", "sgd", EPOCHS, speeds=(1, 1, 1, 1)),
    "speeds-10111": Trial("niid", "classes:2", "sgd", EPOCHS, speeds=(10, 1, 1, 1)),
}


def row(name: str, scores: dict[str, list[Score]]) -> list[str]:
    def average(contender: str, figure: str) -> float:
        return mean(getattr(each, figure) for each in scores[contender])

    better = max(FEDAVG_ROUNDS, key=lambda contender: average(contender, "final"))
    return [
        name,
        f"{average(better, 'final'):.1%}",
        better,
        f"{average('gossipfl', 'final'):.1%}",
        f"{average('gossipfl', 'worst_node'):.1%}",
        f"{average('gossipfl', 'steps_per_exchange'):.0f}",
        *(
            f"{average('gossipfl', figure) / average(better, figure):.2f}x"
            for figure in ("seconds", "bytes_per_node")
        ),
    ]


@click.command(help=__doc__)
@names_option("--only", TRIALS, "The trials to run.")
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="NIID-Bench takes one.")
@data_option
def main(only: list[str], seeds: int, data: str) -> None:
    require_hosts()
    kinds = dict.fromkeys((TRIALS[name].model, TRIALS[name].optimizer) for name in only)
    costs = {kind: measure_costs(*kind, data) for kind in kinds}
    announce(str(costs))
    jobs = [
        (name, contender, replace(TRIALS[name], seed=seed, data=data))
        for name in only
        for contender in ("gossipfl", *FEDAVG_ROUNDS)
        for seed in range(1 if name == "niid-bench" else seeds)
    ]
    results: dict[str, dict[str, list[Score]]] = {name: {} for name in only}
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        work = [(trial, contender, costs[trial.model, trial.optimizer]) for _, contender, trial in jobs]
        for (name, contender, trial), result in zip(jobs, pool.imap(score, work)):
            announce(f"{name}, {contender}, seed {trial.seed}: {result.final:.2%}")
            results[name].setdefault(contender, []).append(result)
    columns = ["", "FedAvg", "averaging", "gossipfl", "Worst node", "Steps per exchange", "Time", "Bytes"]
    print_table(f"Test accuracy, mean of {seeds} seeds", columns, [row(name, results[name]) for name in only])
    save_results("accuracy", results)


if __name__ == "__main__":
    main()
