"""What `gossipfl status` shows."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import time
from dataclasses import asdict
from typing import Any, Callable, Iterator

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gossipfl.cli import words
from gossipfl.cli.printing import Row, console, table, warn
from gossipfl.cli.score_lines import score_lines
from gossipfl.observe.dashboard.rows import progress
from gossipfl.observe.logs import printable
from gossipfl.observe.metrics import COLUMNS
from gossipfl.observe.observed_node import DEAD, ObservedNode
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.board import Board
from gossipfl.protocol.records import MAX_METRICS, Member
from gossipfl.protocol.versions import Version, scores_as_json
from gossipfl.remote.observer import FleetStatus, Observer, no_answer, observe
from gossipfl.remote.versions import Standing, standing
from gossipfl.weights.layout import listing

_WATCH_SECONDS = 1.0
_SCORES_SECONDS = 5.0  # a large fleet's scores are megabytes
_TOO_HOT, _STALLED, _PAUSED = "too hot", "stalled", "paused"
_STYLES = {
    "training": "green",
    "finished": "blue",
    DEAD: "red",
    _TOO_HOT: "red",
    _PAUSED: "yellow",
    _STALLED: "red",
    "left": "dim",
}


def show_status(options: NodeOptions, wait: float, *, as_json: bool) -> None:
    async def look(observer: Observer) -> tuple[FleetStatus, Standing]:
        found = await observer.poll(wait)
        return found, await standing(observer.client, _live(found), wait)

    found, versions = observe(options, look)
    if as_json:
        click.echo(json.dumps(_as_json(found, versions), indent=2))
    elif found.nodes:
        lines = _version_lines(versions)
        console().print(Group(*tables(found.nodes), *([Text(), *lines] if lines else [])))
    if not found.nodes:
        raise no_answer(options, found)
    warn(filter(None, [*found.problems, versions.problem]))


def watch_status(options: NodeOptions, wait: float, *, as_json: bool) -> None:
    """Redraws until Ctrl-C. It may start before the fleet does, and goes on after it."""

    async def watch(observer: Observer) -> None:
        versions, asked_at, rows = Standing(), -math.inf, None
        with _display(options, as_json) as show:
            while True:
                began = time.monotonic()
                found = await observer.poll(wait)
                before, rows = rows, {(each.version, each.result) for each in _live(found)}
                if found.answered and (rows != before or began - asked_at > _SCORES_SECONDS):
                    versions, asked_at = await standing(observer.client, _live(found), wait), began
                show(found, versions)
                await asyncio.sleep(began + _WATCH_SECONDS - time.monotonic())

    with contextlib.suppress(KeyboardInterrupt):
        observe(options, watch)


def tables(nodes: list[ObservedNode]) -> list[RenderableType]:
    boards = [
        (node.member.node, node.member.board) for node in nodes if node.member.board and node.state != "left"
    ]
    return [_training_table(nodes), "", _board_table(boards)] if boards else [_training_table(nodes)]


def frame(options: NodeOptions, found: FleetStatus, versions: Standing) -> Group:
    """One screen of --watch. Problems come first, as a large fleet's rows do not all fit."""
    live = [node for node in found.nodes if node.live]
    facts = [f"{words.counted(len(live), 'node')} up"]
    if (spent := progress(live)) is not None:
        facts.append(f"{spent:.0%} done")
    lines = [Text(f'{time.strftime("%H:%M:%S")}  Fleet "{options.name}": {", ".join(facts)}', "bold")]
    for state in (DEAD, _TOO_HOT, _STALLED, _PAUSED):
        if names := [node.member.node for node in found.nodes if _state(node) == state]:
            lines.append(Text(printable(f"{state.capitalize()}: {listing(names, quoted=False)}"), "red"))
    problems = [*found.problems, versions.problem] if found.answered else [str(no_answer(options, found))]
    lines += [Text(printable(problem), "yellow") for problem in problems if problem]
    return Group(*lines, *_version_lines(versions), "", *(tables(found.nodes) if found.nodes else []))


@contextlib.contextmanager
def _display(options: NodeOptions, as_json: bool) -> Iterator[Callable[[FleetStatus, Standing], None]]:
    out = console()
    if as_json:
        yield lambda found, versions: click.echo(
            json.dumps({**_as_json(found, versions), "answered": found.answered})
        )
    elif out.is_terminal and not out.is_dumb_terminal:
        with Live(console=out, auto_refresh=False) as live:
            yield lambda found, versions: live.update(frame(options, found, versions), refresh=True)
    else:
        yield lambda found, versions: out.print(frame(options, found, versions), "")


def _live(found: FleetStatus) -> list[Member]:
    return [node.member for node in found.nodes if node.live]


def _version_lines(versions: Standing) -> list[Text]:
    current, held = versions.current, versions.held_back
    if current is None:
        return []
    facts = [
        ("Version", f"{current.number} is current (sha256 {current.sha256[:12]})"),
        *score_lines(current),
    ]
    lines = [Text(printable(f"{topic:9}{text}")) for topic, text in facts]
    if held:
        lines.append(Text(printable(f"Warning  Version {held.number} is held back. {held.worse}"), "yellow"))
    return lines


def _as_json(found: FleetStatus, versions: Standing) -> dict[str, Any]:
    current, held = versions.current, versions.held_back
    scores = scores_as_json(current or Version(0, ""))
    return {
        "nodes": [_fields(node) for node in found.nodes],
        "version": current.number if current else None,
        "fleet_metrics": scores.pop("metrics"),
        **scores,
        "held_back": held and {"version": held.number, "sha256": held.sha256, "reason": held.worse},
    }


def _fields(node: ObservedNode) -> dict[str, Any]:
    member = node.member
    return {
        "node": member.node,
        "state": node.state,
        "stalled": node.live and member.stalled,
        "version": member.version or None,
        "round": member.lineage.round if member.layout else None,
        "progress": member.progress,
        "addresses": member.addresses,
        "port": member.port,
        "samples": member.samples,
        "samples_trained": member.trained,
        "samples_per_second": round(node.speed if node.training else member.speed, 1),
        "paused": node.live and member.pause_ordered,
        "device_key": member.device_key,
        "metrics": member.metrics,
        "model_sha256": member.result.sha256 if member.result else None,
        "silent_seconds": round(node.silent_seconds, 1),
        "board": asdict(member.board) if member.board else None,
    }


def _state(node: ObservedNode) -> str:
    if node.live and node.member.pause_ordered:
        return _PAUSED
    if node.live and (node.member.paused or node.member.stalled):
        return _TOO_HOT if node.member.paused else _STALLED
    return node.state


def _number(value: float | None, form: str, unit: str = "") -> str:
    return "" if value is None else f"{value:{form}}{unit}"


def _training_table(nodes: list[ObservedNode]) -> Table:
    detecting = any("mAP50" in node.member.metrics for node in nodes)
    heading, score, form = ("mAP50", "mAP50", ".3f") if detecting else ("Accuracy", "accuracy", ".1%")

    others = [*dict.fromkeys(name for node in nodes for name in node.member.metrics if name not in COLUMNS)]
    others = others[:MAX_METRICS]

    def row(node: ObservedNode) -> Row:
        member, state = node.member, _state(node)
        return [
            member.node,
            (state, _STYLES.get(state, "yellow")),
            node.address,
            str(member.version or ""),
            str(member.lineage.round) if member.lineage.round > 1 else "",
            f"{member.progress:.0%}" if member.epochs else "",
            f"{member.samples:,}" if member.samples or member.layout else "",  # unknown until it has a model
            f"{node.speed:,.0f}" if state == "training" else "",
            _number(member.metrics.get("loss"), ".3f"),
            _number(member.metrics.get(score), form),
            *(_number(member.metrics.get(name), ".4g") for name in others),
        ]

    titles = (
        "Node",
        "State",
        "Address",
        "Version",
        "Round",
        "Progress",
        "Samples",
        "Per second",
        "Loss",
        heading,
        *(f" {printable(name)}" for name in others),  # the space keeps it apart from the titles above
    )
    return table(
        titles,
        [row(node) for node in nodes],
        numeric=range(3, len(titles)),
        optional=["Address", "Round", "Per second", *titles[:10:-1]],
    )


def _board_table(boards: list[tuple[str, Board]]) -> Table:
    """A dead node's last readings stay, as they may say why it died."""

    def row(node: str, board: Board) -> Row:
        sizes = [
            words.size(round(each)) for each in (board.free_bytes, board.memory_bytes) if each is not None
        ]
        return [
            node,
            board.model,
            board.power_mode,
            (_number(board.celsius, ".0f", " C"), "red" if board.too_hot else ""),
            _number(board.watts, ".1f", " W"),
            _number(board.gpu_load, ".0%"),
            "" if board.free_bytes is None else " of ".join(sizes),
        ]

    titles = ("Node", "Board", "Mode", "Temp", "Power", "GPU", "Free memory")
    return table(titles, [row(*each) for each in boards], numeric=range(3, 7), optional=["Board"])
