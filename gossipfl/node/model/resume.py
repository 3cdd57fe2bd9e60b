"""The model that a run opens with: the caller's, the one in the last checkpoint, or the last run's."""

from __future__ import annotations

import contextlib
import hashlib
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Mapping

from msgspec import structs

from gossipfl.adapters.portable.sharing import PRIVATE_PREFIX
from gossipfl.errors import UsageError
from gossipfl.node.model.enrolment import Enrolment
from gossipfl.node.model.files import ModelFiles, with_private
from gossipfl.observe.logs import Log
from gossipfl.protocol.provenance import Provenance, as_version
from gossipfl.protocol.records import History, Lineage, Result
from gossipfl.store.checkpoints import Checkpoint, Totals
from gossipfl.store.folder import SAMPLES, StateFolder
from gossipfl.store.model_file import ModelFile
from gossipfl.store.sample_ids import SampleIds
from gossipfl.store.spill import spilled
from gossipfl.weights import guards
from gossipfl.weights.layout import MAX_VALUES, Layout, Role
from gossipfl.weights.snapshot import OutlinedState, Snapshot, start_id
from gossipfl.weights.tensor_bytes import Array, under

_SHARE_LESS = 'With share="trainable", frozen tensors are neither copied, sent nor saved.'
_LARGE_BASE = 2**20  # values


@dataclass(frozen=True)
class FirstModel:
    """The weights that the trainer came with, which a node that stays keeps on disk for `train --fresh`."""

    lineage: Lineage
    tensors: Mapping[str, Array]


@dataclass(frozen=True)
class Opening:
    """All that a run begins with."""

    enrolment: Enrolment
    checkpoint: Checkpoint  # matches the live model
    untrained_optimizer: OutlinedState
    sample_ids: SampleIds
    result_file: bytes = b""  # if the checkpoint is of a finished round
    first_model: FirstModel | None = None


def read_stored(folder: StateFolder, log: Log) -> Checkpoint | None:
    def report(path: Path, reason: str) -> None:
        log.warning("checkpoint damaged", path=str(path), detail=f"It is set aside, as {reason}.")

    return folder.newest_checkpoint(report)


def check_size(layout: Layout) -> None:
    if layout.size > MAX_VALUES:
        raise UsageError(
            f"The model has {layout.size:,} values, and the limit is {MAX_VALUES:,} (2 GiB). " + _SHARE_LESS
        )


def open_model(
    enrolment: Enrolment,
    stored: Checkpoint | None,
    folder: StateFolder,
    log: Log,
    *,
    fresh: bool,
    stays: bool = False,
) -> Opening:
    """Runs in the trainer's thread, since resuming writes to the live model."""
    new = _as_given(enrolment, folder)
    if stays:
        new = _with_first_model(new, folder, log)
    for note in enrolment.adapter.notes:
        log.warning("model partly shared", detail=note)
    layout, given, frozen = new.checkpoint.layout, new.checkpoint.provenance, set(enrolment.adapter.frozen())
    untrained = sum(spec.size for spec in layout.tensors if spec.name in frozen)
    if untrained > max(layout.size / 2, _LARGE_BASE) and not layout.recipe:
        log.warning(
            "mostly frozen", detail=f"{untrained:,} of {layout.size:,} values are frozen. {_SHARE_LESS}"
        )
    if stored and not fresh:
        if enrolment.supplied and not stored.provenance.lineage.start.startswith(given.lineage.start):
            log.warning(
                "weights not used",
                detail="The stored run goes on. To start from them, add --fresh (fresh=True).",
            )
        try:
            opening = _resume(new, stored, folder, log)
        except ValueError:
            differences = " ".join(layout.differences(stored.layout, "The stored run"))
            raise UsageError(
                f"{folder.shown} holds a run of another model. {differences} "
                "Choose another --name, or set it aside with --fresh (fresh=True)."
            ) from None
        log.info("resumed", work=stored.provenance.work)
        return opening
    if fresh:
        # With the seed of an earlier start, it would otherwise pass for that one.
        lineage = Lineage(given.lineage.start + secrets.token_hex(4), enrolment.supplied)
        history = (stored.provenance.history if stored else History()).successor(secrets.token_hex(6))
        new = replace(new, checkpoint=replace(new.checkpoint, provenance=Provenance(lineage, history)))
    # A model file with no checkpoint beside it is set aside too: the finish would overwrite it.
    if fresh or folder.model.exists():
        try:
            previous = folder.set_aside()
        except OSError as error:
            raise UsageError(f"Cannot set the old state in {folder.shown} aside: {error.strerror}.") from None
        if previous:
            log.info("old state set aside", path=str(previous))
    new.sample_ids.store(())
    return new


def reopen_model(enrolment: Enrolment, last: Opening, folder: StateFolder, log: Log) -> Opening:
    """For a trainer that enrols again. `last` holds the model as its last run left it."""
    new, stored = _as_given(enrolment, folder), last.checkpoint
    if enrolment.adapter is last.enrolment.adapter:
        new = replace(new, untrained_optimizer=last.untrained_optimizer, first_model=last.first_model)
        stored = replace(
            stored, snapshot=replace(stored.snapshot, local=OutlinedState())
        )  # the live one stands
    elif last.first_model:
        new = _with_first_model(new, folder, log)
    try:
        return _resume(new, stored, folder, log, last.result_file)
    except ValueError:
        _keep(stored, last.result_file, folder, log)
    new.sample_ids.store(())
    return replace(new, checkpoint=replace(new.checkpoint, totals=stored.totals))


def _with_first_model(new: Opening, folder: StateFolder, log: Log) -> Opening:
    given = new.checkpoint
    try:
        tensors = spilled(given.snapshot.tensors, {}, folder.path)
    except OSError as error:
        log.info("first weights not kept", detail=f"{error.strerror}. `train --fresh` will need a peer's.")
        return new
    return replace(new, first_model=FirstModel(given.provenance.lineage, tensors))


def _as_given(enrolment: Enrolment, folder: StateFolder) -> Opening:
    adapter = enrolment.adapter
    layout = Layout(adapter.specs, enrolment.classes, enrolment.recipe, adapter.base_hashes)
    check_size(layout)
    if not any(spec.size and spec.role is not Role.UNMIXED for spec in layout.tensors):
        raise UsageError("The model has no floating-point tensors, so there is nothing to average.")
    snapshot = Snapshot(adapter.tensors(), adapter.optimizer_state(), adapter.local_state())
    for array in snapshot.optimizer.tensors.values():
        array.flags.writeable = False  # it stays the untrained state, so no later snapshot may reuse it
    try:
        guards.check_model(layout, snapshot.tensors)
    except guards.UnsoundError as error:
        raise UsageError(f"The model is unusable before any training: {error}.") from None
    lineage = Lineage(start_id(layout, snapshot.tensors), enrolment.supplied)
    checkpoint = Checkpoint(
        layout, Provenance(lineage, History.first(secrets.token_hex(6))), Totals(), snapshot
    )
    sample_ids = SampleIds(folder.path / SAMPLES, enrolment.data_id or folder.data_id, enrolment.sample_ids)
    return Opening(enrolment, checkpoint, snapshot.optimizer, sample_ids)


def _resume(
    new: Opening, stored: Checkpoint, folder: StateFolder, log: Log, result_file: bytes = b""
) -> Opening:
    """Raises ValueError if the stored model is neither of our layout, nor can be grown to it."""
    adapter, layout, provenance = new.enrolment.adapter, new.checkpoint.layout, stored.provenance
    files, snapshot, local = ModelFiles(layout, new.enrolment.grow), stored.snapshot, stored.snapshot.local
    if stored.layout != layout:
        if (stored.layout.classes, stored.layout.recipe) == (layout.classes, layout.recipe):
            raise ValueError("its tensors differ")
        grown = files.fit(ModelFile(dict(snapshot.tensors), stored.layout.classes, stored.layout.recipe))
        snapshot = Snapshot(grown, new.untrained_optimizer)
        if new.enrolment.grow and (private := under(PRIVATE_PREFIX, dict(local.tensors))):
            private = new.enrolment.grow(ModelFile(private, stored.layout.classes, stored.layout.recipe))
            local = replace(local, tensors={PRIVATE_PREFIX + name: each for name, each in private.items()})
        log.info("model grown", classes=len(layout.classes))
    if provenance.result:
        result_file = result_file or _result_file(stored, provenance.result, folder)
        if result_file:  # after a rollback with no node running, the checkpoint's own tensors are not its
            snapshot = Snapshot(files.parse(result_file), snapshot.optimizer)
            if local.outline and provenance.published.round != provenance.lineage.round:
                private = files.parse_private(folder.versions.read_private(provenance.held.sha256))
                local = with_private(local, private)
            with contextlib.suppress(OSError):  # a round may open at once. An old folder has no versions/.
                folder.versions.add(provenance.held, result_file)
        else:
            provenance = provenance.without_result()
    adapter.load(snapshot.tensors)
    if local.outline:
        adapter.load_local(local)
    snapshot = replace(snapshot, local=local if local.outline else new.checkpoint.snapshot.local)
    try:
        adapter.load_optimizer(snapshot.optimizer)
    except ValueError as error:
        log.warning("optimizer state not restored", detail=f"The stored state is not used: {error}.")
        snapshot = replace(snapshot, optimizer=new.untrained_optimizer)
    ours = (table.get(folder.data_id) for table in (provenance.covered, provenance.ledger.data))
    new.sample_ids.store([each.data_id for each in ours if each])
    checkpoint = replace(stored, layout=layout, provenance=provenance, snapshot=snapshot)
    return replace(new, checkpoint=checkpoint, result_file=result_file)


def _result_file(stored: Checkpoint, result: Result, folder: StateFolder) -> bytes:
    """The published file, rebuilt if it has been moved or changed. Empty if it cannot be."""
    with contextlib.suppress(OSError):
        data = folder.model.read_bytes()
        if hashlib.sha256(data).hexdigest() == result.sha256:
            return data
    if data := folder.versions.read(result.sha256):
        return data
    data, sha256 = ModelFiles(stored.layout, None).dump(stored.snapshot.tensors)
    return data if sha256 == result.sha256 else b""


def _keep(stored: Checkpoint, result_file: bytes, folder: StateFolder, log: Log) -> None:
    """Files a model that is given up for another architecture."""
    provenance, reason = stored.provenance, "the fleet trains another model"
    if not provenance.work:
        return
    if provenance.result:
        data, version = result_file, provenance.held
    else:
        data, sha256 = ModelFiles(stored.layout, None).dump(stored.snapshot.tensors)
        number = max((each.number for each in folder.versions.versions()), default=0) + 1
        version = as_version(provenance, number, sha256, 0, 0)
    try:
        folder.versions.add(structs.replace(version, kept=reason), data)
    except OSError as error:
        raise UsageError(f"Cannot keep this node's model in {folder.shown}: {error.strerror}.") from None
    log.warning(
        "model kept",
        detail=f"This node's model gives way, as {reason}. It is kept as version {version.number}.",
    )
