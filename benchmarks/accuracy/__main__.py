"""Accuracy on skewed Fashion-MNIST under the board profile, beside FedAvg and pooled data.

    python -m benchmarks.accuracy

All train the same model from the same start, on the same split, samples and schedule. FedAvg averages every
20 steps, and its server costs no time. "With gains", that server also has a momentum, averages Adam's second
moments and holds BatchNorm late in the run.

gossipfl is the shipped node in virtual time. Under the board profile a step takes 5 ms and leaves two cores
idle, and an exchange costs three times what it is first measured to cost between two real nodes. Training
waits for exchanges as it does in `gossipfl run`, except in the trial with no budget.

--without adds a row with one mechanism switched off: `all` is plain averaging, and `low-rank` makes every
exchange dense. --real repeats the first seed with real processes. They share this machine's cores, so all
their times are stretched alike: the step, the link and the cost of an exchange.
"""

from __future__ import annotations

import multiprocessing
import os
from dataclasses import replace
from statistics import mean
from unittest import mock

import click

from benchmarks.accuracy.contenders import ABLATIONS, BASELINES, score
from benchmarks.accuracy.costs import measure_costs
from benchmarks.accuracy.real import run_real
from benchmarks.accuracy.table import TRIALS
from benchmarks.accuracy.trials import Score
from benchmarks.report import announce, data_option, names_option, print_table, require_hosts, save_results
from benchmarks.usage import KEEP_FREED_MEMORY

_FORMS = {
    "Accuracy": lambda score: (score.final, ".1%"),
    "Worst node": lambda score: (score.worst_node, ".1%"),
    "Half-way": lambda score: (score.half_way, ".1%"),
    "Steps per exchange": lambda score: (score.steps_per_exchange, ".1f"),
    "Seconds": lambda score: (score.seconds, ".1f"),
    "MB per node": lambda score: (score.bytes_per_node / 1e6, ".1f"),
}


def _cells(scores: list[Score]) -> list[str]:
    figures = ((mean(read(each)[0] for each in scores), read(scores[0])[1]) for read in _FORMS.values())
    return [format(value, form) if value else "" for value, form in figures]


@click.command(help=__doc__)
@names_option("--only", TRIALS, "The trials to run.")
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True)
@names_option("--baselines", BASELINES, "What to compare with.")
@names_option("--without", ABLATIONS, f"What to switch off: {', '.join(ABLATIONS)}.", all_by_default=False)
@click.option("--real", is_flag=True, help="Repeat the first seed with real processes.")
@data_option
def main(
    only: list[str], seeds: int, baselines: list[str], without: list[str], real: bool, data: str
) -> None:
    require_hosts()
    trials = {name: replace(TRIALS[name], data=data) for name in only}
    kinds = dict.fromkeys((trial.model, trial.optimizer) for trial in trials.values())
    costs = {kind: measure_costs(*kind, data) for kind in kinds}
    announce(str(costs))
    jobs = [
        (name, (replace(trial, seed=seed), contender, costs[trial.model, trial.optimizer]))
        for name, trial in trials.items()
        for contender in ("gossipfl", *(f"without {each}" for each in without), *baselines)
        for seed in range(seeds)
    ]
    results: dict[str, dict[str, list[Score]]] = {name: {} for name in only}
    with mock.patch.dict(os.environ, KEEP_FREED_MEMORY):
        pool = multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0)))
    with pool:
        for (name, (trial, contender, _)), result in zip(jobs, pool.imap(score, [job for _, job in jobs])):
            announce(f"{name}, {contender}, seed {trial.seed}: {result.final:.2%}")
            results[name].setdefault(contender, []).append(result)
    for name, trial in trials.items() if real else ():
        announce(f"{name}, real processes")
        results[name]["real processes"] = [run_real(trial, costs[trial.model, trial.optimizer])]
    rows = [[f"{name}, {who}", *_cells(scores)] for name in only for who, scores in results[name].items()]
    print_table(f"Mean of {seeds} seeds", ["", *_FORMS], rows)
    save_results("accuracy", results)


if __name__ == "__main__":
    main()
