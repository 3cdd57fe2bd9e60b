"""Four hosts train the default model on skewed parts of Fashion-MNIST, given only a key.

    python -m benchmarks.fleet

Each runs `gossipfl run --data FASHION --shard I/4 --split dirichlet:0.5`. In the `rough` run the first
node is killed with SIGKILL at a third of the fleet's progress and started again, and a fifth host joins at
one half with a part of the same kind (another seed's).

In the `skewed` run eight hosts have two classes each, and `pooled` is one host with all the data.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import torch
from safetensors.torch import load_file
from torch import nn

from benchmarks import fashion
from benchmarks.report import data_option, names_option, print_table, require_hosts, save_results
from gossipfl.store.keys import new_key
from testbed.namespaces import Host, Lan
from testbed.processes import GOSSIPFL, NodeProcess, logged_at, wait_until

NODES = 4
DEADLINE_SECONDS = 1200


def run_fleet(lan: Lan, folder: Path, data: str, *, rough: bool) -> dict[str, Any]:
    key, hosts = new_key().text, [lan.add_host() for _ in range(NODES + 1)]

    def start(index: int, host: Host, *more: str) -> NodeProcess:
        share = ("--shard", f"{index % NODES}/{NODES}", "--split", "dirichlet:0.5")
        return NodeProcess(
            folder / f"node{index}", [*GOSSIPFL, "run", "--data", data, *share, *more], host, key=key
        )

    def reach(progress: float) -> None:
        watched = nodes[1]
        wait_until(
            lambda: any(r["progress"] >= progress for r in watched.rows()), "progress", DEADLINE_SECONDS
        )

    began = time.monotonic()
    nodes = [start(index, hosts[index]) for index in range(NODES)]
    last_up = max(logged_at(node.await_event("node up")) for node in nodes)
    all_found = max(logged_at(node.await_event("peer found", peers=NODES - 1)) for node in nodes)
    figures: dict[str, Any] = {
        "Seconds from the last node being up until each knows all": all_found - last_up
    }
    if rough:
        reach(1 / 3)
        nodes[0].kill()
        calm_rows = [len(node.rows()) for node in nodes[1:]]
        nodes[0] = start(0, hosts[0])
        reach(1 / 2)
        nodes.append(start(NODES, hosts[NODES], "--seed", "1"))
    results = [node.result(DEADLINE_SECONDS) for node in nodes]
    figures.update(
        {
            "Seconds in all": time.monotonic() - began,
            "Distinct model_sha256": len({result["model_sha256"] for result in results}),
            "Test accuracy, %": 100 * results[0]["metrics"]["accuracy"],
            "The file's accuracy in plain PyTorch, %": 100 * plain_accuracy(nodes[0].state, data),
            "Exchanges per node": statistics.mean(result["exchanges"] for result in results),
            "MB sent per node": statistics.mean(result["bytes_sent"] for result in results) / 1e6,
        }
    )
    if rough:
        first = nodes[NODES].events("evaluated")[0]
        nearest = [
            min(node.events("evaluated"), key=lambda event: abs(logged_at(event) - logged_at(first)))
            for node in nodes[:NODES]
        ]
        figures["The newcomer's first evaluation, %"] = 100 * first["accuracy"]
        figures["The others' evaluations nearest in time, mean %"] = 100 * statistics.mean(
            event["accuracy"] for event in nearest
        )
        figures["The others' slowest 2 s after the kill, over their usual speed before"] = min(
            min(speeds(node.rows()[calm - 1 :])) / statistics.median(speeds(node.rows()[:calm]))
            for node, calm in zip(nodes[1:], calm_rows)
        )
    return figures


def run_split(lan: Lan, folder: Path, data: str, size: int) -> dict[str, Any]:
    key, nodes = new_key().text, []
    for index in range(size):
        share = ("--shard", f"{index}/{size}", "--split", "classes:2") * (size > 1)
        command = [*GOSSIPFL, "run", "--data", data, *share]
        nodes.append(NodeProcess(folder / f"node{index}", command, lan.add_host(), key=key, wait_for=size))
    results = [node.result(DEADLINE_SECONDS) for node in nodes]
    return {
        "Distinct model_sha256": len({result["model_sha256"] for result in results}),
        "Test accuracy, %": 100 * results[0]["metrics"]["accuracy"],
        "Exchanges per node": statistics.mean(result["exchanges"] for result in results),
    }


def speeds(rows: list[dict[str, float]]) -> list[float]:
    """Samples per second between rows of metrics.csv, leaving out each node's own evaluations."""
    return [
        (b["samples_trained"] - a["samples_trained"]) / (b["seconds"] - a["seconds"])
        for a, b in zip(rows, rows[1:])
        if "accuracy" not in b and b["seconds"] - a["seconds"] > 1
    ]


def plain_accuracy(state: Path, data: str) -> float:
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    model.load_state_dict(load_file(state / "model.safetensors"))
    test = fashion.load(data, "t10k")
    pixels = torch.clamp(test.images * fashion.PIXEL_SPREAD + fashion.PIXEL_MEAN, 0, 1)
    return fashion.accuracy(model, fashion.Samples(pixels, test.labels))


@click.command(help=__doc__)
@data_option
@names_option("--only", ["pooled", "skewed", "calm", "rough"], "The runs to make.")
def main(data: str, only: list[str]) -> None:
    require_hosts()
    results = {}
    for name in only:
        with tempfile.TemporaryDirectory() as folder, Lan() as lan:
            if name in ("pooled", "skewed"):
                results[name] = run_split(lan, Path(folder), data, 1 if name == "pooled" else 8)
            else:
                results[name] = run_fleet(lan, Path(folder), data, rough=name == "rough")
    figures = list(results[only[-1]])
    rows = [
        [figure, *(f"{run[figure]:.4g}" if figure in run else "" for run in results.values())]
        for figure in figures
    ]
    print_table("`gossipfl run` on Fashion-MNIST", ["", *results], rows)
    save_results("fleet", results)


if __name__ == "__main__":
    main()
