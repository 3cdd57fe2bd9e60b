"""What `gossipfl status` shows."""

from __future__ import annotations

import json
import sys
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gossipfl.errors import GossipError
from gossipfl.node.observer import Seen, survey
from gossipfl.node.options import NodeOptions
from gossipfl.observe.logs import printable

_STYLES = {"training": "green", "finished": "blue", "dead": "red", "left": "dim"}


def show_status(options: NodeOptions, *, as_json: bool) -> None:
    found = survey(options)
    if as_json:
        click.echo(json.dumps({"nodes": [_fields(seen) for seen in found.nodes]}, indent=2))
    elif found.nodes:
        Console(width=None if sys.stdout.isatty() else 200).print(_table(found.nodes))
    if not found.nodes:
        advice = " ".join(found.problems) or "If one is running, multicast may be blocked: add --peer HOST."
        raise GossipError(f'No node of the fleet "{options.name}" answered. {advice}')
    for problem in found.problems:
        click.echo(f"gossipfl: {printable(problem)}", err=True)


def _fields(seen: Seen) -> dict[str, Any]:
    member = seen.member
    return {
        "node": member.node,
        "state": seen.state,
        "progress": member.progress,
        "addresses": member.addresses,
        "port": member.port,
        "samples": member.samples,
        "samples_trained": member.trained,
        "samples_per_second": round(member.speed, 1),
        "metrics": member.metrics,
        "model_sha256": member.result.sha256 if member.result else None,
        "silent_seconds": round(seen.silent_seconds, 1),
    }


def _table(nodes: list[Seen]) -> Table:
    table = Table("Node", "State", "Address", box=box.SIMPLE_HEAD, collapse_padding=True, show_edge=False)
    detecting = any("mAP50" in seen.member.metrics for seen in nodes)
    heading, score, form = ("mAP50", "mAP50", ".3f") if detecting else ("Accuracy", "accuracy", ".1%")
    for title in ("Progress", "Samples", "Per second", "Loss", heading):
        table.add_column(title, justify="right")
    for seen in nodes:
        member, metrics = seen.member, seen.member.metrics
        table.add_row(
            Text(printable(member.node), overflow="fold"),
            Text(seen.state, _STYLES.get(seen.state, "yellow")),
            Text(
                printable(f"{member.addresses[0]}:{member.port}") if member.addresses else "", overflow="fold"
            ),
            f"{member.progress:.0%}" if member.epochs else "",
            f"{member.samples:,}",
            f"{member.speed:,.0f}" if seen.state == "training" else "",
            f"{metrics['loss']:.3f}" if "loss" in metrics else "",
            format(metrics[score], form) if score in metrics else "",
        )
    return table
