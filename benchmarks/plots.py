"""Accuracy against time and against bytes, from the saved results of two other benchmarks.

    python -m benchmarks.accuracy && python -m benchmarks.speedup && python -m benchmarks.plots

It writes docs/accuracy.png, and needs matplotlib.
"""

from __future__ import annotations

import json
from typing import Any

import click
from matplotlib.figure import Figure

from benchmarks.accuracy.__main__ import PLOTTED
from benchmarks.report import RESULTS, announce
from benchmarks.rivals import ROOT

PICTURE = ROOT / "docs" / "accuracy.png"
SPEEDUP_CASE = "100"
Curve = list  # of (seconds, bytes per node, accuracy)


def _saved(name: str, case: str) -> dict[str, Any]:
    try:
        return json.loads((RESULTS / f"{name}.json").read_text())["results"][case]
    except (OSError, KeyError):
        raise click.ClickException(f"run `python -m benchmarks.{name}` first") from None


def _skewed() -> dict[str, Curve]:
    return {
        contender if contender == "gossipfl" else f"FedAvg, {contender}": [
            (point["seconds"], point["bytes_per_node"], point["accuracy"]) for point in runs[0]["curve"]
        ]
        for contender, runs in _saved("accuracy", PLOTTED).items()
        if runs[0]["curve"]
    }


def _slow_link() -> dict[str, Curve]:
    return {
        contender: [(p["seconds"], p["bytes_sent"] / 2, p["accuracy"]) for p in runs[0]["curve"]]
        for contender, runs in _saved("speedup", SPEEDUP_CASE).items()
    }


def _draw(by_time: Any, by_bytes: Any, title: str, curves: dict[str, Curve]) -> None:
    for index, (name, curve) in enumerate(curves.items(), 1):
        seconds, sent, accuracy = zip(*curve)
        percent = [100 * value for value in accuracy]
        style = {"color": "C0", "linewidth": 2.5} if name == "gossipfl" else {"color": f"C{index}"}
        by_time.plot(seconds, percent, marker=".", label=name, **style)
        if name != "single":
            by_bytes.plot([count / 1e6 for count in sent], percent, marker=".", **style)
    by_time.set(xlabel="seconds", ylabel="test accuracy, %", xlim=(0, None))
    by_time.set_title(title, loc="left")
    by_bytes.legend(
        *by_time.get_legend_handles_labels(), frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
    )
    by_bytes.set(xlabel="MB on the network, per node", xscale="log")
    for axes in (by_time, by_bytes):
        axes.grid(alpha=0.3)


@click.command(help=__doc__)
def main() -> None:
    figure = Figure(figsize=(10, 7), dpi=90, layout="constrained")
    top, bottom = figure.subplots(2, 2, sharey="row")
    _draw(*top, "8 nodes, 2 classes each, BatchNorm CNN, SGD", _skewed())
    _draw(*bottom, f"2 nodes, the same data, 2 M weights, {SPEEDUP_CASE} Mbit/s", _slow_link())
    figure.savefig(PICTURE)
    announce(f"Saved {PICTURE.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
