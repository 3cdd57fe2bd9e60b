"""The `gossipfl` group and the commands that run on this device. Each imports lazily, to start quickly."""

from __future__ import annotations

import os
import sys
import traceback
from pathlib import Path
from typing import Any

import click

from gossipfl.cli import words
from gossipfl.cli.completion import complete_values, completion
from gossipfl.cli.flags import flags, json_flag, node_flags, resolve
from gossipfl.cli.fleet_commands import dashboard, ping, pull, rollback, status, verify, versions
from gossipfl.cli.model_commands import evaluate, export, predict
from gossipfl.cli.order_commands import invite, pause, resume, revoke, stop, train
from gossipfl.cli.printing import say
from gossipfl.errors import GossipError, UsageError
from gossipfl.observe.crashes import tracing_fatal_signals
from gossipfl.observe.logs import make_log
from gossipfl.options.definitions import NodeOptions, TaskOptions
from gossipfl.options.resolving import definitions, fleet_key
from gossipfl.store import keys
from gossipfl.weights.layout import listing

_DOCTOR_OPTIONS = ["name", "project", "key_file", "port", "interface", "peer", "no_mdns", "max_temperature"]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="gossipfl", prog_name="gossipfl")
def cli() -> None:
    """Train one model on many devices, with no server.

    \b
    gossipfl demo
    gossipfl run --data ./images
    gossipfl status --help
    """


for command in (
    completion,
    dashboard,
    evaluate,
    export,
    ping,
    predict,
    pull,
    rollback,
    status,
    verify,
    versions,
    *(invite, revoke, pause, resume, stop, train),
):
    cli.add_command(command)


@cli.command()
@click.argument("task_file", metavar="[TASK.py]", required=False, type=Path)
@flags(TaskOptions)
@node_flags()
def run(task_file: Path | None, **parsed: Any) -> None:
    """Train with every node that holds the same key and name.

    \b
    gossipfl run --data ./images
    gossipfl run --data readings.csv --label activity
    gossipfl run --data data.yaml --model yolov8s.pt --imgsz 416
    gossipfl run task.py
    """
    node, task = resolve(NodeOptions, parsed), resolve(TaskOptions, parsed)
    from gossipfl.cli.run_view import RunView
    from gossipfl.tasks.run import run as run_task

    with tracing_fatal_signals(node.crash_dumps), RunView(node) as view:
        try:
            run_task(task_file, node, task, make_log(node.log_level, node.log_format, view.write_log), view)
        except GossipError as error:
            if (cause := error.__cause__) and node.log_level == "debug":
                traceback.print_exception(type(cause), cause, cause.__traceback__)
            raise


@cli.command()
@click.argument("task_file", metavar="[TASK.py]", required=False, type=Path)
@click.option("--nodes", type=click.IntRange(2, 64), default=4, show_default=True, help="In the fleet.")
@json_flag
@flags(TaskOptions, only=[name for name in definitions(TaskOptions) if name not in ("shard", "personalise")])
@node_flags(only=["project", "max_bandwidth", "bits", "robust", "local_batch_norm"])
def simulate(task_file: Path | None, nodes: int, as_json: bool, **parsed: Any) -> None:
    """Try a task on this machine: a fleet, each node alone, and pooled data.

    \b
    gossipfl simulate --data ./images --nodes 4 --split classes:2
    gossipfl simulate task.py --split dirichlet:0.3 --max-bandwidth 5 --json
    """
    node, task = resolve(NodeOptions, parsed), resolve(TaskOptions, parsed)
    from gossipfl.cli.simulation_view import show_simulation
    from gossipfl.data.split import Split

    Split.parse(task.split or "iid")
    if not (task_file or task.data):
        raise UsageError("There is nothing to train on. Pass --data PATH, or a task file.")
    options = {name: getattr(node, name) for name in ("bits", "robust", "local_batch_norm")}
    rate = node.max_bandwidth and f"{node.max_bandwidth / 1000:f}kB/s"
    plot = node.project / "simulation.svg"
    show_simulation(nodes, task, task_file, plot, as_json=as_json, max_bandwidth=rate, **options)


@cli.command()
def demo() -> None:
    """Watch four nodes on this machine learn what none can alone.

    \b
    gossipfl demo
    """
    from gossipfl.cli.demo_view import show_demo

    show_demo()


@cli.command()
@node_flags(only=["key_file"])
def key(**parsed: Any) -> None:
    """Print the fleet key, making one if there is none.

    \b
    gossipfl key
    gossipfl key --key-file fleet.key
    """
    options = resolve(NodeOptions, parsed)
    found, _ = keys.read_or_make_key(options.key_file) if options.key_file else fleet_key(options, make=True)
    click.echo(found.text)


@cli.command()
@json_flag
@click.option("--report", type=Path, metavar="FILE", help="Also write a bug report, with no key and no data.")
@click.option("--python", metavar="PROGRAM", help="The trainer's Python, if it trains through the sidecar.")
@flags(TaskOptions, only=["device"])
@node_flags(only=_DOCTOR_OPTIONS)
def doctor(as_json: bool, report: Path | None, python: str | None, **parsed: Any) -> None:
    """Check this machine and its network, and show each fix.

    \b
    gossipfl doctor
    gossipfl doctor --python python3.6
    gossipfl doctor --peer orin-2 --report report.json
    """
    node, task = resolve(NodeOptions, parsed), resolve(TaskOptions, parsed)
    from gossipfl.cli.doctor_view import show_checks

    show_checks(node, task.device, python, report, as_json=as_json)


@cli.command()
@click.option(
    "--socket",
    metavar="PATH",
    help="Where the trainer connects; also GOSSIPFL_SOCKET.  [default: gossipfl.sock]",
)
@click.option(
    "--write-client",
    metavar="PATH",
    help="Write the trainer's client to this folder or .py file, or -, and exit.",
)
@node_flags()
def sidecar(socket: str | None, write_client: str | None, **parsed: Any) -> None:
    """Be the node for a trainer in another process or Python.

    \b
    gossipfl sidecar --write-client .    # for the trainer: import gossipfl_client as gossipfl
    gossipfl sidecar --wait-for 2
    """
    from gossipfl.sidecar import client_file

    if write_client == "-":
        sys.stdout.buffer.write(client_file.source())
        return
    if write_client is not None:
        path = client_file.write(Path(os.path.expanduser(write_client)))
        say(f"Wrote {path}. In the trainer: import {path.stem} as gossipfl")
        return

    from gossipfl.sidecar.service import Sidecar
    from gossipfl.sidecar.wire import socket_path

    service = Sidecar(Path(socket_path(socket)), resolve(NodeOptions, parsed))
    if service.new_key and sys.stdout.isatty():  # never into a file or a pipe, which may be a log
        click.echo(f"A new key was made. On every other device: export GOSSIPFL_KEY={service.new_key.text}")
    service.run()


@cli.group(invoke_without_command=True)
@click.pass_context
def cache(context: click.Context) -> None:
    """Free the disk of state that is no longer needed.

    \b
    gossipfl cache clear
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@cache.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only show what would go.")
@node_flags(only=["name", "project"])
def clear(yes: bool, dry_run: bool, **parsed: Any) -> None:
    """Remove a run's checkpoints and leftovers. Models, results and the key stay.

    \b
    gossipfl cache clear
    gossipfl cache clear --name ppe --dry-run
    gossipfl cache clear --project /var/lib/gossipfl --yes
    """
    options = resolve(NodeOptions, parsed)
    from gossipfl.store.cache import find_stale, is_state_folder, remove_stale

    path = options.project / options.name
    if not is_state_folder(path):
        others = [each.name for each in _children(options.project) if is_state_folder(each)]
        hint = f" With --name, choose from {listing(others)}." if others else ""
        say(f"Nothing to remove: there is no run in {path}.{hint}")
        return
    stale = find_stale(path)
    for file in stale.spared:
        say(f"Keeping {file}, which holds the only copy of a final model.")
    if not stale.sizes:
        say(f"Nothing to remove in {path}.")
        return
    say("To remove:")
    for file, size in stale.sizes.items():
        say(f"{words.size(size):>10}  {file}")
    if stale.unfinished:
        say("This run has not finished. Without its checkpoints, this node starts anew.")
    if dry_run or not (yes or _confirm(f"Remove {_amount(stale.sizes)}?")):
        say("Nothing was removed.")
        return
    say(f"Removed {_amount(remove_stale(path, stale.sizes))}.")


def _children(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []


def _amount(sizes: dict[Path, int]) -> str:
    return f"{words.counted(len(sizes), 'file')} ({words.size(sum(sizes.values()))})"


def _confirm(question: str) -> bool:
    try:
        return click.confirm(question)
    except click.Abort:
        if sys.stdin.isatty():
            raise
        click.echo()
        raise UsageError("Nothing was removed, as no one is there to ask. Add --yes.") from None


for command in cli.commands.values():
    command.short_help = (command.help or "").partition("\n\n")[0]  # or click would cut a long one short
complete_values(cli)
