"""The commands that need the fleet key: inviting and revoking devices, and giving orders."""

from __future__ import annotations

from typing import Any, Callable

import click

from gossipfl.cli.flags import F, json_flag, node_flags, resolve
from gossipfl.cli.fleet_commands import DISCOVERY, checked_wait
from gossipfl.cli.printing import warn
from gossipfl.errors import UsageError
from gossipfl.options import parsers
from gossipfl.options.definitions import NodeOptions
from gossipfl.options.resolving import fleet_key
from gossipfl.store.keys import DeviceKey, default_key_file


def _read_with(
    read: Callable[[Any], Any], origin: str
) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def read_one(value: Any) -> Any:
        try:
            return read(value)
        except ValueError as error:
            raise UsageError(f"{origin} must be {error}, not {value!r:.80}.") from None

    def callback(_context: click.Context, _parameter: click.Parameter, given: Any) -> Any:
        return (
            tuple(map(read_one, given))
            if isinstance(given, tuple)
            else None
            if given is None
            else read_one(given)
        )

    return callback


_name_argument = click.argument("device", metavar="NAME", callback=_read_with(parsers.short_text, "NAME"))
_node_flag = click.option(
    "--node",
    "nodes",
    metavar="NAME",
    multiple=True,
    callback=_read_with(parsers.short_text, "--node"),
    help="Only this node. Repeatable.",
)


def _order_flags(command: F) -> F:
    wait = click.option(
        "--wait",
        default=5.0,
        metavar="SECONDS",
        callback=checked_wait,
        help="How long to wait for nodes to obey.  [default: 5]",
    )
    return json_flag(wait(node_flags(only=DISCOVERY)(command)))


def _give(kind: str, parsed: dict[str, Any], **fields: Any) -> None:
    wait, as_json, options = parsed.pop("wait"), parsed.pop("as_json"), resolve(NodeOptions, parsed)
    from gossipfl.cli.order_view import show_order

    show_order(options, kind, fields, wait, as_json=as_json)


@click.command()
@_name_argument
@node_flags(only=["key_file"])
def invite(device: str, **parsed: Any) -> None:
    """Print a key for one device, which can be revoked.

    \b
    gossipfl invite orin-1 > orin-1.key
    """
    options = resolve(NodeOptions, parsed)
    key, made = fleet_key(options, make=True)
    if isinstance(key, DeviceKey):
        raise UsageError(f'`invite` needs the fleet key, and this is the device key of "{key.name}".')
    from gossipfl.net import tls
    from gossipfl.remote.revocations import Revocations

    if made:
        new = f"There was no fleet key, so a new one is in {default_key_file()}."
        warn([f"{new} Back it up. For a fleet that exists, set GOSSIPFL_KEY or --key-file instead."])
    revocations = Revocations(key, options.project / options.name)
    warn(revocations.problems)
    warn(
        f'"{device}" is revoked in the fleet "{fleet}", which will refuse this key. Invite another name.'
        for fleet in sorted({each.fleet for each in revocations.known.values() if device in each.nodes})
    )
    click.echo(tls.invite(key, device).text)


@click.command()
@_name_argument
@_order_flags
def revoke(device: str, **parsed: Any) -> None:
    """Shut out, for good, every device key of this name.

    \b
    gossipfl revoke orin-3
    """
    _give("revoke", parsed, nodes=(device,))


@click.command()
@_node_flag
@_order_flags
def pause(nodes: tuple[str, ...], **parsed: Any) -> None:
    """Hold training until `resume`, also across restarts.

    \b
    gossipfl pause
    gossipfl pause --node orin-2
    """
    _give("pause", parsed, nodes=nodes)


@click.command()
@_node_flag
@_order_flags
def resume(nodes: tuple[str, ...], **parsed: Any) -> None:
    """End a pause.

    \b
    gossipfl resume
    """
    _give("resume", parsed, nodes=nodes)


@click.command()
@_node_flag
@_order_flags
def stop(nodes: tuple[str, ...], **parsed: Any) -> None:
    """Have nodes save and exit. Started again, they resume.

    \b
    gossipfl stop
    gossipfl stop --node orin-2 --json
    """
    _give("stop", parsed, nodes=nodes)


@click.command()
@click.option(
    "--epochs",
    metavar="N",
    callback=_read_with(parsers.amount(), "--epochs"),
    help="Passes over the fleet's data; each node's own by default.",
)
@click.option(
    "--lr",
    metavar="X",
    callback=_read_with(parsers.amount(), "--lr"),
    help="The peak learning rate; each node's own by default.",
)
@click.option("--fresh", is_flag=True, help="Begin from the first weights. The versions so far are kept.")
@_order_flags
def train(epochs: float | None, lr: float | None, fresh: bool, **parsed: Any) -> None:
    """Open a round on every node that stays or watches.

    \b
    gossipfl train
    gossipfl train --epochs 5 --lr 0.01
    """
    _give("train", parsed, epochs=epochs or 0.0, lr=lr or 0.0, fresh=fresh)
