"""A rollback in a state folder whose node is not running.

The checkpoint decides. A node that resumes from it completes whatever a power cut has left undone.
"""

from __future__ import annotations

import dataclasses
import secrets
from pathlib import Path

from msgspec.structs import replace

from gossipfl.errors import GossipError, UsageError
from gossipfl.net.orders import sign_order
from gossipfl.net.signing import Signer
from gossipfl.node.model.files import ModelFiles
from gossipfl.node.model.resume import read_stored
from gossipfl.node.reports.outcome import Outcome
from gossipfl.observe.logs import Log
from gossipfl.protocol import provenance
from gossipfl.protocol.orders import Kind, Order
from gossipfl.protocol.records import History
from gossipfl.protocol.versions import Version
from gossipfl.store.checkpoints import Checkpoint
from gossipfl.store.files import write_atomically
from gossipfl.store.folder import StateFolder
from gossipfl.store.history import read_catalogue, read_version
from gossipfl.store.model_file import ModelFile, parse_model
from gossipfl.store.orders import StoredOrders, read_orders, write_orders
from gossipfl.weights.layout import Layout

_OLD_BEST = "best-before-rollback.pt"


@dataclasses.dataclass(frozen=True)
class SetAside:
    """What a rollback has moved out of the way."""

    unpublished: Version | None  # the model of a round that was under way
    best: Path | None  # a detector's best.pt, which cannot be rebuilt without Ultralytics


def roll_back_in(
    folder: StateFolder, target: Version, log: Log, signer: Signer | None = None, fleet: str = ""
) -> SetAside:
    """Raises GossipError."""
    stored, data = read_stored(folder, log), read_version(folder.shown, target)
    if stored is None:
        raise UsageError(
            f"{folder.shown} has no checkpoint, so no node can go on from there. "
            f"`gossipfl pull --version {target.number}` saves that model."
        )
    model = parse_model(data)
    if not _can_resume(stored.layout, model):
        raise UsageError(f"Version {target.number} is of another model than the one that is trained now.")

    last, catalogue = stored.provenance, read_catalogue(folder.shown)
    epochs = max((each.epochs for each in last.covered.values()), default=0)
    rolled_back = provenance.roll_back(last, target, epochs, secrets.token_hex(6))
    try:
        _authorise(folder, rolled_back.history, signer, fleet)
        for version in catalogue.versions:  # an old folder has its only one in model.safetensors
            if version.sha256 == catalogue.current and not folder.versions.path(version.sha256):
                folder.versions.add(version, read_version(folder.shown, version))
        unpublished = _keep_unpublished(stored, epochs, folder)
        folder.save_checkpoint(dataclasses.replace(stored, provenance=rolled_back))
        outdated = folder.best.exists() and target.sha256 != catalogue.current
        best = folder.best.replace(folder.best.with_name(_OLD_BEST)) if outdated else None
        if private := folder.versions.read_private(target.sha256):
            write_atomically(folder.private, private)
        write_atomically(folder.model, data)
        folder.write_result(_outcome(stored, target, model, folder.data_id).as_json())
    except OSError as error:
        raise GossipError(
            f"Cannot write to {folder.shown}: {error.strerror}. "
            f"Mend that, and run `gossipfl rollback {target.number}`."
        ) from None
    return SetAside(unpublished, best)


def _authorise(folder: StateFolder, history: History, signer: Signer | None, fleet: str) -> None:
    """Peers take a rollback from a node with a device key only with the fleet key's order."""
    try:
        stored = read_orders(folder.orders)
    except ValueError:
        stored = StoredOrders()
    if signer.device if signer else stored.device_key:
        raise UsageError("`rollback` needs the fleet key, and this node has a device key.")
    if signer and stored.device_key:
        number = max((each.read().number for each in stored.orders), default=0) + 1
        order = sign_order(signer, Order(number, Kind.ROLLBACK, fleet, histories=history.replaces))
        write_orders(folder.orders, replace(stored, orders=(*stored.orders, order)))


def _can_resume(layout: Layout, model: ModelFile) -> bool:
    """Only a built-in task's model grows, and only by its classes and categories."""
    if (model.classes, model.recipe) == (layout.classes, layout.recipe):
        return layout.fits(model.tensors)
    names = {spec.name for spec in layout.tensors}
    return bool(layout.recipe) and set(model.classes) <= set(layout.classes) and set(model.tensors) == names


def _keep_unpublished(stored: Checkpoint, epochs: float, folder: StateFolder) -> Version | None:
    if stored.provenance.result or not stored.provenance.recent:
        return None
    files = ModelFiles(stored.layout, None)
    data, sha256 = files.dump(stored.snapshot.tensors)
    number = max((each.number for each in folder.versions.versions()), default=0) + 1
    made = provenance.as_version(stored.provenance, number, sha256, epochs, 0)
    version = folder.versions.get(sha256) or replace(made, missing={}, kept="the fleet was rolled back")
    folder.versions.add(version, data)
    if not folder.versions.private_path(sha256).exists():
        folder.versions.add_private(sha256, files.dump_private(stored.snapshot.local))
    return version


def _outcome(stored: Checkpoint, target: Version, model: ModelFile, device: str) -> Outcome:
    return Outcome(
        current=target,
        published=target,
        left_early=False,
        missing=target.missing,
        final=not target.missing,
        metrics=target.scores[device].figures.metrics if device in target.scores else {},
        totals=stored.totals,
        agreed_with=(),
        rollbacks=0,
        classes=model.classes,
    )
