"""Whose work is in the result where not every host can call every other, or not as quickly.

    python -m benchmarks.networks

At every step, each real node adds a random matrix of its own to one of 4 MB, which no low rank can carry. Its
share is how much of that is in the result, over the mean, so 1 is fair. A firewall on each host drops the
calls that the shape rules out.
In `hub` the first host has no data, and can call no one. In `slow` the last of three has 1 Mbit/s, and `even`
is the same fleet without that. It needs nftables.
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

import gossipfl
from benchmarks.faults.programs import module_command
from benchmarks.report import names_option, print_table, require_hosts, save_results
from gossipfl.store.keys import new_key
from testbed.namespaces import Lan
from testbed.processes import NodeProcess
from testbed.shapes import SHAPES, lay_out

SIZES = {"line": 8, "rooms": 6, "hub": 5, "slow": 3, "even": 3}
_STEP_SECONDS = 0.05


def measure(shape: str, lan: Lan, folder: Path, seconds: float) -> dict[str, float]:
    size, key = SIZES[shape], new_key().text
    hosts = [lan.add_host(1 if (shape, rank) == ("slow", 2) else None) for rank in range(size)]
    if shape in SHAPES:
        lay_out(shape, hosts)
    nodes = []
    for rank, host in enumerate(hosts):
        steps = 0 if (shape, rank) == ("hub", 0) else round(seconds / _STEP_SECONDS)
        command = module_command("benchmarks.networks", "node", str(rank), str(size), str(steps))
        nodes.append(
            NodeProcess(folder / str(rank), command, host, key=key, wait_for=size, log_level="debug")
        )
    results = [node.result(900) for node in nodes]
    counts = np.array(json.loads(nodes[0].output))[shape == "hub" :]
    return {
        "Least share": counts.min() / counts.mean(),
        "Greatest share": counts.max() / counts.mean(),
        "False deaths": sum(len(node.events("peer lost")) for node in nodes),
        "Distinct results": len({result["model_sha256"] for result in results}),
        "Exchanges of the first two": len(nodes[0].events("exchanged", peer="1")),
    }


def _change_of(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).standard_normal((1000, 1000), np.float32) / 1000


def _node(rank: int, size: int, steps: int) -> None:
    change = _change_of(rank)
    model = {"w": np.zeros_like(change)}
    with gossipfl.join(model, samples=10_000 * bool(steps)) as node:
        for _ in range(steps):
            model["w"] += change
            time.sleep(_STEP_SECONDS)
            node.step(10)
    print([float(np.vdot(model["w"], _change_of(each))) for each in range(size)])


@click.command(help=__doc__)
@names_option("--only", SIZES, "The shapes to try.")
@click.option("--seconds", type=click.FloatRange(1), default=30, show_default=True, help="Of training.")
def main(only: list[str], seconds: float) -> None:
    require_hosts()
    results = {}
    for shape in only:
        with tempfile.TemporaryDirectory() as folder, Lan() as lan:
            results[shape] = measure(shape, lan, Path(folder), seconds)
    rows = [[shape, *(f"{value:.3g}" for value in found.values())] for shape, found in results.items()]
    print_table("Shares of the result", ["", *results[only[0]]], rows)
    save_results("networks", results)


if __name__ == "__main__":
    _node(*map(int, sys.argv[2:])) if sys.argv[1:2] == ["node"] else main()
