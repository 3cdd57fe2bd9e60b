"""The memory that a node adds to a training process, as the fleet and the model grow.

"fleet": 4 and then 16 nodes train an 11 M model with SGD and momentum, resting between steps so that
they fit on a few cores. Each process first trains alone, before importing gossipfl, which gives its bare
peak. The fleet runs until every node has made `--exchanges` exchanges, and then finishes. The table
gives how far the kernel's high-water mark of resident memory rose, in the worst node and the median
one. Sixteen nodes may need 15 GB.

"model": the exchange benchmark with 11 M and with 112 M weights, two nodes, unshaped.
Figures that are linear in the model grow 10 times at most.
"""

from __future__ import annotations

from dataclasses import dataclass
from statistics import median

import click

from benchmarks import exchange
from benchmarks.crew import start_crew
from benchmarks.report import announce, names_option, print_table, ratio, require_hosts, save_results
from benchmarks.usage import peak_bytes
from benchmarks.workers.memory_gossipfl import MemoryJob
from benchmarks.workers.rounds import RoundsJob

MODEL = "11M"
REST_SECONDS_PER_NODE = 0.06
YOLO_WEIGHTS = 11_200_000
MODEL_WEIGHTS = (YOLO_WEIGHTS, 10 * YOLO_WEIGHTS)
BYTES_PER_WEIGHT = 4
# What a node may add: this many copies of the model, and a fixed amount for its libraries.
ALLOWED_COPIES, ALLOWED_EXTRA_BYTES = 4, 100e6


@dataclass(frozen=True)
class FleetResult:
    """The lists have one entry for each node."""

    model_bytes: int
    bare_bytes: list[int]
    added_bytes: list[int]
    partners: list[int]


def measure_fleet(nodes: int, exchanges: int) -> FleetResult:
    announce(f"{nodes} nodes")
    job = MemoryJob(MODEL, rest_seconds=REST_SECONDS_PER_NODE * nodes)
    with start_crew("memory_gossipfl", job, label=f"memory {nodes} nodes", size=nodes, pinned=False) as crew:
        model_bytes = crew.replies()[0]
        bare = [peak_bytes(worker.process.pid) for worker in crew.workers]
        crew.tell("join")
        for worker in crew.workers:
            crew.wait_until(
                lambda worker=worker: len(worker.exchanges()) >= exchanges, f"{exchanges} exchanges"
            )
        crew.ask("finish")
        return FleetResult(
            model_bytes,
            bare,
            added_bytes=[
                peak_bytes(worker.process.pid) - before for worker, before in zip(crew.workers, bare)
            ],
            partners=[len({event["peer"] for event in worker.exchanges()}) for worker in crew.workers],
        )


def measure_model(weights: int, rounds: int) -> exchange.Result:
    announce(f"{weights / 1e6:g} M weights")
    return exchange.measure("gossipfl", RoundsJob(weights // YOLO_WEIGHTS), None, rounds)


def _megabytes(count: float) -> str:
    return f"{count / 1e6:.0f}"


def _allowance(model_bytes: int) -> str:
    return _megabytes(ALLOWED_COPIES * model_bytes + ALLOWED_EXTRA_BYTES)


def _print_fleets(results: dict[int, FleetResult]) -> None:
    first = next(iter(results.values()))
    print_table(
        f"Peak memory of a node, in MB; the model is {_megabytes(first.model_bytes)}",
        ["Nodes", "Bare", "Added, median", "Added, worst", "Growth", "Allowed", "Most partners"],
        [
            [
                str(nodes),
                _megabytes(median(result.bare_bytes)),
                _megabytes(median(result.added_bytes)),
                _megabytes(max(result.added_bytes)),
                ratio(max(result.added_bytes), max(first.added_bytes)),
                _allowance(result.model_bytes),
                str(max(result.partners)),
            ]
            for nodes, result in results.items()
        ],
    )


def _print_models(results: dict[int, exchange.Result]) -> None:
    first = next(iter(results.values()))
    print_table(
        "One exchange between two nodes, unshaped",
        ["Weights", "Seconds", "Growth", "CPU seconds", "Growth", "MB added", "Growth", "Allowed"],
        [
            [
                f"{weights / 1e6:g} M",
                f"{result.seconds:.3f}",
                ratio(result.seconds, first.seconds),
                f"{result.cpu_seconds:.3f}",
                ratio(result.cpu_seconds, first.cpu_seconds),
                _megabytes(result.added_peak_bytes),
                ratio(result.added_peak_bytes, first.added_peak_bytes),
                _allowance(weights * BYTES_PER_WEIGHT),
            ]
            for weights, result in results.items()
        ],
    )


@click.command(help=__doc__)
@names_option("--only", ["fleet", "model"], "The parts to run.")
@click.option("--nodes", type=click.IntRange(2), multiple=True, default=[4, 16], show_default=True)
@click.option("--exchanges", type=click.IntRange(1), default=16, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="For each model size.")
def main(only: list[str], nodes: tuple[int, ...], exchanges: int, rounds: int) -> None:
    require_hosts()
    results = {}
    if "fleet" in only:
        results["fleet"] = {size: measure_fleet(size, exchanges) for size in nodes}
        _print_fleets(results["fleet"])
    if "model" in only:
        results["model"] = {weights: measure_model(weights, rounds) for weights in MODEL_WEIGHTS}
        _print_models(results["model"])
    save_results("memory", results)


if __name__ == "__main__":
    main()
