"""Running `gossipfl` as its users do, for the benchmarks that compare only scores."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import Any, Sequence

import click

from gossipfl.store.keys import new_key
from testbed.processes import GOSSIPFL, NodeProcess

DEADLINE_SECONDS = 3600


def train(folder: Path, commands: Sequence[Sequence[Any]], **options: Any) -> list[NodeProcess]:
    """One node on loopback for each command. Returns them once they have ended with one model."""
    shared = {"key": new_key().text, "wait_for": len(commands), "port": 0, **options}
    nodes = [NodeProcess(folder / f"node{index}", each, **shared) for index, each in enumerate(commands)]
    try:
        if len({node.result(DEADLINE_SECONDS)["model_sha256"] for node in nodes}) != 1:
            raise click.ClickException("the nodes ended with different models")
    finally:
        for node in nodes:
            node.kill()
    return nodes


def predictions(model: Path, files: Sequence[Path]) -> list[dict[str, Any]]:
    command = [*GOSSIPFL, "predict", "--json", "--model", str(model), *map(str, files)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["predictions"]
