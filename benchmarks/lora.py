"""LoRA on a frozen language model, on two nodes with different texts, and a very large frozen base.

    python -m benchmarks.lora

One node has prose and the other code, both from Python's own library. Each text also trains alone, with no
node, for as many steps as one node takes. Perplexity is on held-out pieces. "Other traffic" is
all that a node sends, less the weights of its ordinary exchanges. The models are downloaded.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import click

from benchmarks.crew import ROOT
from benchmarks.report import print_table, save_results
from benchmarks.runs import DEADLINE_SECONDS, train
from benchmarks.usage import peak_bytes
from testbed.processes import NodeProcess

TEXTS = ("prose", "code")


def figures_of(process: NodeProcess) -> dict[str, float]:
    if process.exit_code(DEADLINE_SECONDS):
        raise click.ClickException(process.log)
    return json.loads(process.output.splitlines()[-1])


def compare(model: str, steps: int, folder: Path) -> list[list[str]]:
    commands = [[sys.executable, "-m", "benchmarks.workers.lora", model, text, steps] for text in TEXTS]
    processes = [NodeProcess(folder / text, [*each, "alone"]) for text, each in zip(TEXTS, commands)]
    alone = list(map(figures_of, processes))
    os.environ["HF_HUB_OFFLINE"] = "1"
    nodes = train(folder, commands, log_level="debug")
    del os.environ["HF_HUB_OFFLINE"]
    fleet = list(map(figures_of, nodes))
    added = max(ours["peak"] - bare["peak"] for ours, bare in zip(fleet, alone))
    mixed = [
        sum(
            each["send"]["bytes"]
            for each in node.events("exchange stages")
            if "send" in each and "whole_model" not in each
        )
        for node in nodes
    ]
    other = max(node.result()["bytes_sent"] - sent for node, sent in zip(nodes, mixed))
    rows = [
        [f"{model}, {text} alone", *(f"{own[each]:.1f}" for each in TEXTS), "", ""]
        for text, own in zip(TEXTS, alone)
    ]
    costs = f"{added / 1e6:.0f}", f"{other / fleet[0]['adapter']:.1f}"
    return [*rows, [f"{model}, the fleet", *(f"{fleet[0][each]:.1f}" for each in TEXTS), *costs]]


def join_a_large_base(folder: Path) -> list[str]:
    """One node, whose steps would take seconds each if the base were hashed again."""
    import torch

    import gossipfl
    from gossipfl.store.keys import new_key

    model = torch.nn.Linear(64, 64)
    model.base = torch.nn.Parameter(torch.ones(2**30, dtype=torch.bfloat16), requires_grad=False)
    options = {
        "key": new_key().text,
        "project": folder,
        "interface": "lo",
        "no_mdns": True,
        "log_level": "error",
    }
    bare, began, longest = peak_bytes(os.getpid()), time.monotonic(), 0.0
    with gossipfl.join(model, samples=1, share="trainable", **options) as node:
        joined = time.monotonic()
        while (before := time.monotonic()) < joined + 5:
            node.step(1)
            longest = max(longest, time.monotonic() - before)
            time.sleep(0.01)
    return [f"{joined - began:.1f}", f"{1000 * longest:.1f}", f"{(peak_bytes(os.getpid()) - bare) / 1e6:.0f}"]


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, default=["distilbert/distilgpt2", "openai-community/gpt2"])
@click.option("--steps", default=60, show_default=True, help="Of each node.")
def main(models: list[str], steps: int) -> None:
    os.environ["PYTHONPATH"] = str(ROOT)
    with tempfile.TemporaryDirectory() as name:
        rows = [
            row for index, model in enumerate(models) for row in compare(model, steps, Path(name, str(index)))
        ]
        print_table(
            "Perplexity", ["", *TEXTS, "MB above the bare process", "Other traffic, in adapters"], rows
        )
        large = join_a_large_base(Path(name))
    print_table("A frozen base of 2**30 values", ["Seconds to join", "Longest step, ms", "MB added"], [large])
    save_results("lora", {"models": rows, "large base": large})


if __name__ == "__main__":
    main()
