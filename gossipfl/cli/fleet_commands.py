"""The commands that look at a fleet from any machine with its key. None joins it, and none imports torch."""

from __future__ import annotations

import contextlib
import gc
import json
import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator
from urllib.parse import quote

import click

from gossipfl.cli.flags import json_flag, node_flags, resolve
from gossipfl.cli.printing import say
from gossipfl.errors import UsageError
from gossipfl.observe.logs import make_log, printable
from gossipfl.options.definitions import NodeOptions
from gossipfl.options.resolving import NoKeyError

if TYPE_CHECKING:
    from gossipfl.observe.dashboard.server import Dashboard

DISCOVERY = ["name", "key_file", "interface", "peer", "no_mdns"]
_DASHBOARD = ["project", "timeout", "dashboard_host", "dashboard_port", "dashboard_token_file"]
_MAX_WAIT_SECONDS = 600


def checked_wait(_context: click.Context, _parameter: click.Parameter, seconds: float) -> float:
    if not 0 < seconds <= _MAX_WAIT_SECONDS:
        raise UsageError(f"--wait must be above 0 and at most {_MAX_WAIT_SECONDS} seconds, not {seconds:g}.")
    return seconds


@contextlib.contextmanager
def _quick_imports() -> Iterator[None]:
    """Keeps the garbage collector off imported modules: scanning them takes a third of a quick command."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


_wait_flag = click.option(
    "--wait",
    default=0.8,
    metavar="SECONDS",
    callback=checked_wait,
    help="How long to wait for an answer.  [default: 0.8]",
)


@click.command()
@click.option("--watch", "-w", is_flag=True, help="Show it anew every second, until Ctrl-C.")
@json_flag
@_wait_flag
@node_flags(only=DISCOVERY)
def status(watch: bool, as_json: bool, wait: float, **parsed: Any) -> None:
    """Show the fleet, from any machine that holds the key.

    \b
    gossipfl status
    gossipfl status --watch --name ppe
    gossipfl status --json --peer orin-1.local
    """
    with _quick_imports():
        from gossipfl.cli.status_view import show_status, watch_status

    (watch_status if watch else show_status)(resolve(NodeOptions, parsed), wait, as_json=as_json)


@click.command()
@click.argument("nodes", metavar="[NODE]...", nargs=-1)
@click.option("--all", "everyone", is_flag=True, help="Every node of the fleet, as when none is named.")
@json_flag
@_wait_flag
@node_flags(only=DISCOVERY)
def ping(nodes: tuple[str, ...], everyone: bool, as_json: bool, wait: float, **parsed: Any) -> None:
    """Time each node's answer, and fail if one is down.

    \b
    gossipfl ping --all
    gossipfl ping orin-2 192.168.1.23
    """
    if nodes and everyone:
        raise UsageError("Name some nodes or give --all, but not both.")
    with _quick_imports():
        from gossipfl.cli.ping_view import show_ping

    show_ping(resolve(NodeOptions, parsed), nodes, wait, as_json=as_json)


@click.command()
@click.argument("given", metavar="[FILE]", required=False, type=Path)
@click.option(
    "--output", "-o", type=Path, metavar="FILE", help="A file or a folder.  [default: NAME.safetensors]"
)
@click.option("--version", metavar="VERSION", help="A version's number, or the start of its hash.")
@node_flags(only=[*DISCOVERY, "project", "timeout"])
def pull(given: Path | None, output: Path | None, version: str | None, **parsed: Any) -> None:
    """Save the fleet's current model on this machine.

    \b
    gossipfl pull
    gossipfl pull --name ppe --output today.safetensors
    gossipfl pull --version 3
    """
    options = resolve(NodeOptions, parsed)
    if given and output:
        raise UsageError(f"Name one file, not both {given} and {output}.")
    from gossipfl.cli.pull_view import show_pull

    show_pull(options, given or output or Path(f"{options.name}.safetensors"), version)


@click.command()
@json_flag
@_wait_flag
@node_flags(only=[*DISCOVERY, "project"])
def versions(as_json: bool, wait: float, **parsed: Any) -> None:
    """List the fleet's versions, or else those in the state folder.

    \b
    gossipfl versions
    gossipfl versions --json --name ppe --project /var/lib/gossipfl/runs
    """
    with _quick_imports():
        from gossipfl.cli.versions_view import show_versions

    show_versions(resolve(NodeOptions, parsed), wait, as_json=as_json)


@click.command()
@click.argument("version", metavar="[VERSION]", required=False)
@node_flags(only=[*DISCOVERY, "project", "timeout"])
def rollback(version: str | None, **parsed: Any) -> None:
    """Make an earlier version current on every device.

    VERSION is a number or the start of a hash; by default, the parent of the current version. Naming one
    that was held back accepts it.

    \b
    gossipfl rollback
    gossipfl rollback 3 --name ppe
    """
    options = resolve(NodeOptions, parsed)
    from gossipfl.cli.versions_view import show_rollback

    show_rollback(options, version)


@click.command()
@click.argument("first", metavar="A", type=Path)
@click.argument("second", metavar="[B]", required=False, type=Path)
@json_flag
@node_flags(only=[*DISCOVERY, "timeout"])
def verify(first: Path, second: Path | None, as_json: bool, **parsed: Any) -> None:
    """Compare two models, or one with the running fleet's.

    Each is a safetensors file, a checkpoint or a run's folder. The exit code is 0 only if they are equal.

    \b
    gossipfl verify runs/default from-orin-2.safetensors
    gossipfl verify runs/default/model.safetensors    # with the fleet's
    """
    from gossipfl.api.verify import fleet_side, side_of
    from gossipfl.weights.comparison import compare

    options = resolve(NodeOptions, parsed)
    found = compare(side_of(first), side_of(second) if second else fleet_side(options))
    if as_json:
        verdicts = {name: getattr(found, name) for name in ("equal", "compatible", "weights_equal")}
        values = {name: gap if math.isfinite(gap) else None for name, gap in found.values.items()}
        click.echo(json.dumps({**verdicts, **asdict(found), "values": values}, indent=2))
    else:
        for line in found.lines():
            say(line)
    if not found.equal:
        sys.exit(1)


@click.command()
@node_flags(only=[*DISCOVERY, *_DASHBOARD])
def dashboard(**parsed: Any) -> None:
    """Show the fleet in a browser, from any machine that holds the key.

    \b
    gossipfl dashboard
    gossipfl dashboard --name ppe --dashboard-host 0.0.0.0
    """
    options = resolve(NodeOptions, parsed)
    from gossipfl.net.loop_thread import run_in_thread
    from gossipfl.remote.dashboard import serve_dashboard, serve_stored_run
    from gossipfl.remote.observer import observe
    from gossipfl.store.cache import is_state_folder

    log = make_log(options.log_level, options.log_format)
    with contextlib.suppress(KeyboardInterrupt):
        try:
            observe(options, lambda observer: serve_dashboard(observer, options, log, _announce))
        except NoKeyError as error:
            if not is_state_folder(options.project / options.name):
                raise
            run_in_thread(serve_stored_run(str(error), options, log, _announce))


def _announce(served: Dashboard) -> None:
    """Like the key, the token is shown on a terminal only."""
    shown = served.token and sys.stdout.isatty()
    click.echo(f"{served.url}#token={quote(served.token, safe='')}" if shown else served.url)
    where = f"Its token is in {printable(str(served.token_file))}. " if served.token else ""
    click.echo(f"Open that in a browser. {where}Ctrl-C ends this.", err=True)
