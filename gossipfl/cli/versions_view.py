"""`versions`, `rollback` and `pull --version`: with the fleet, or else in the state folder."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from gossipfl.cli import words
from gossipfl.cli.order_view import warn_of_cancelled
from gossipfl.cli.printing import Row, console, say, table, warn
from gossipfl.errors import GossipError, UsageError
from gossipfl.net.orders import sign_order
from gossipfl.net.signing import Signer
from gossipfl.observe.logs import make_log
from gossipfl.options.definitions import NodeOptions
from gossipfl.options.resolving import NoKeyError, fleet_key
from gossipfl.protocol.messages import Catalogue
from gossipfl.protocol.orders import Kind, SignedOrder
from gossipfl.protocol.versions import Version, find
from gossipfl.protocol.versions import as_json as version_as_json
from gossipfl.remote import queries
from gossipfl.remote.observer import PATIENT_SECONDS, Observer, no_answer, observe
from gossipfl.remote.orders import cancelling, histories_of, new_order, require_fleet_key, waiting_orders
from gossipfl.remote.versions import FleetVersions, await_rollback, fleet_versions, roll_back
from gossipfl.store.cache import is_state_folder
from gossipfl.store.folder import LockedError, StateFolder
from gossipfl.store.history import read_catalogue, read_version
from gossipfl.weights.layout import listing


@dataclass(frozen=True)
class _Found:
    """The versions, and where they were found."""

    catalogue: Catalogue
    fleet: FleetVersions | None = None
    silence: str = ""  # why they are not the fleet's


def show_versions(options: NodeOptions, wait: float, *, as_json: bool) -> None:
    found = _find_versions(options, wait)
    listed = [_fields(version, found) for version in found.catalogue.versions]
    if as_json:
        source = "fleet" if found.fleet else "folder"
        click.echo(json.dumps({"versions": listed, "source": source}, indent=2))
        return
    where = f'the fleet "{options.name}"' if found.fleet else f"{_folder(options)}, as no node answered"
    say(f"{words.counted(len(listed), 'version')} in {where}")
    if listed:
        titles = ("Version", "sha256", "State", "From", "Samples", "Work of", "Scores")
        numbers = {each.sha256: str(each.number) for each in found.catalogue.versions}
        rows = [_row(each, numbers) for each in listed]
        console().print(table(titles, rows, range(4, 5), optional=["Work of", "Samples"]))
    for each in listed:
        if each["reason"]:
            state = "held back" if each["held_back"] else "kept" if each["kept"] else "worse"
            say(f"Version {each['version']} is {state}. {each['reason']}")


def fetch_version(options: NodeOptions, wanted: str) -> queries.FleetModel:
    """From a live node that stores it, or else from the state folder."""
    found, folder = _find_versions(options, PATIENT_SECONDS), _folder(options)
    local = read_catalogue(folder) if found.fleet and is_state_folder(folder) else Catalogue()
    try:
        version = find(found.catalogue.versions, wanted)
    except UsageError:  # a number that the fleet uses never means another model
        known = {each.sha256 for each in found.catalogue.versions}
        version = find(
            [*(each for each in local.versions if each.sha256 not in known), *found.catalogue.versions],
            wanted,
        )
    current = version.sha256 == found.catalogue.current
    if storing := found.fleet.storing(version.sha256) if found.fleet else []:
        return observe(options, lambda each: queries.fetch_version(each.client, storing, version, current))
    if found.fleet and version.sha256 not in local.stored:
        raise GossipError(f"No live node stores the model of version {version.number}.")
    return queries.FleetModel.of(version, read_version(folder, version), str(folder), current)


def show_rollback(options: NodeOptions, wanted: str | None) -> None:
    found = _find_versions(options, PATIENT_SECONDS)
    if not found.fleet:
        _roll_back_here(options, wanted, found.silence)
        return
    fleet, target = found.fleet, _target(found.catalogue, wanted)

    async def carry_out(observer: Observer) -> tuple[list[str], list[str]]:
        require_fleet_key(observer, "rollback")
        nodes = (await observer.poll(PATIENT_SECONDS)).nodes
        waiting = waiting_orders(observer.orders, [each.member for each in nodes if each.live])
        fields = {"histories": histories_of([each.member for each in nodes]), "cancels": cancelling(waiting)}
        warn_of_cancelled(waiting)

        def order() -> SignedOrder:
            signed = sign_order(observer.signer, new_order(observer, Kind.ROLLBACK, options.name, **fields))
            observer.accept([signed])
            return signed

        before = await roll_back(observer.client, fleet.storing(target.sha256), target, order)
        say(f"Version  {target.number} is current again (sha256 {target.sha256[:12]})")
        return await await_rollback(observer, before, target, options.timeout)

    taken, lagging = observe(options, carry_out)
    if taken:
        say(f"Held by  {listing(taken, quoted=False)}")
    if lagging:
        say(f"Not yet  {listing(lagging, quoted=False)}: `gossipfl status` shows each node's version")
    say("Note     Devices that are off take it when they return.")


def _roll_back_here(options: NodeOptions, wanted: str | None, silence: str) -> None:
    from gossipfl.node.model.offline_rollback import roll_back_in

    try:
        folder = StateFolder(_folder(options))
    except LockedError:
        raise GossipError(
            f"A node is running in {_folder(options)}, but did not answer, so nothing was changed. "
            f"Reach it or stop it, and try again. {silence}"
        ) from None
    with contextlib.closing(folder):
        target = _target(read_catalogue(folder.shown), wanted)
        aside = roll_back_in(
            folder, target, make_log(options.log_level, options.log_format), _signer(options), options.name
        )
    say(f"Version  {target.number} is current again in {folder.shown} (sha256 {target.sha256[:12]})")
    if aside.unpublished:
        say(f"Kept     the round that was under way, as version {aside.unpublished.number}")
    if aside.best:
        say(f"Warning  weights/best.pt held another version, and is now weights/{aside.best.name}.")
        say("         The node writes the right one when it next runs.")
    say("Note     No node answered. The fleet follows, and --on-version runs, when this node next runs.")


def _signer(options: NodeOptions) -> Signer | None:
    try:
        return Signer(fleet_key(options, make=False)[0])
    except NoKeyError:
        return None


def _target(catalogue: Catalogue, wanted: str | None) -> Version:
    known = {each.sha256: each for each in catalogue.versions}
    if wanted is not None:
        target = find(catalogue.versions, wanted)
    elif not (current := known.get(catalogue.current)):
        raise UsageError("No version is current yet, so there is none to go back from.")
    elif not (current.parents and current.parents[0] in known):
        raise UsageError(f"No parent of version {current.number} is kept. Name one of `gossipfl versions`.")
    else:
        target = known[current.parents[0]]
    if target.sha256 not in catalogue.stored:
        raise GossipError(f"The model of version {target.number} is not stored within reach.")
    return target


def _folder(options: NodeOptions) -> Path:
    return options.project / options.name


def _find_versions(options: NodeOptions, wait: float) -> _Found:
    async def ask(observer: Observer) -> FleetVersions:
        status = await observer.poll(wait)
        if not status.answered:
            return FleetVersions([], [str(no_answer(options, status))])
        return await fleet_versions(observer.client, [node.member for node in status.nodes if node.live])

    try:
        fleet = observe(options, ask)
    except NoKeyError as error:
        fleet = FleetVersions([], [str(error)])
    if fleet.answers:
        warn(fleet.problems)
        return _Found(fleet.merged(), fleet)
    silence, folder = " ".join(fleet.problems) or "No live node has a model yet.", _folder(options)
    if not is_state_folder(folder):
        raise GossipError(f"There is no run in {folder}: see --project and --name. {silence}")
    return _Found(read_catalogue(folder), silence=silence)


def _fields(version: Version, found: _Found) -> dict[str, Any]:
    catalogue, storing = found.catalogue, found.fleet.storing(version.sha256) if found.fleet else []
    fields = version_as_json(version, catalogue.versions, catalogue.current, catalogue.stored)
    return {**fields, "stored_on": sorted(each.node for each in storing)}


def _row(fields: dict[str, Any], numbers: dict[str, str]) -> Row:
    states = [name.replace("_", " ") for name in ("current", "held_back", "kept") if fields[name]]
    style = "green" if fields["current"] else "yellow"
    return [
        str(fields["version"]),
        fields["sha256"][:12],
        (", ".join(states + ["no model"] * (not fields["stored"])), style),
        ", ".join(numbers.get(parent, parent[:8]) for parent in fields["parents"]),
        f"{sum(fields['work_by_node'].values()):,}",
        listing(fields["nodes"], quoted=False),
        words.scores(fields["metrics"]),
    ]
