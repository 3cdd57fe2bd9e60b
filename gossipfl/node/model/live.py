"""The jobs that read and write the live model. All state here belongs to the trainer's thread."""

from __future__ import annotations

from dataclasses import dataclass

from gossipfl.adapters.base import Adapter
from gossipfl.learning.rule import Rule
from gossipfl.node.mailbox import Mailbox
from gossipfl.node.model.files import private_in
from gossipfl.store.model_file import ModelFile, dump_model
from gossipfl.weights import guards
from gossipfl.weights.layout import Layout
from gossipfl.weights.snapshot import Copier, OutlinedState, Snapshot


@dataclass(frozen=True)
class Capture:
    """A snapshot that has passed the guards."""

    snapshot: Snapshot
    size: int  # in bytes
    cpu_seconds: float
    stepped: bool  # since the model was last replaced


class LiveModel:
    """The model that is being trained. The event loop only puts these methods in the mailbox."""

    def __init__(self, adapter: Adapter, layout: Layout, rule: Rule, mailbox: Mailbox) -> None:
        self.snapshot_inconsistent = False  # a copy was interrupted twice, so it is half old and half new
        self._adapter, self._layout, self._rule, self._mailbox = adapter, layout, rule, mailbox
        self._largest: float | None = None  # the largest weight in the last snapshot, if we had trained it
        self._loaded_at = 0  # the trainer's sample count when the model was last overwritten
        mailbox.set_device_wait(adapter.wait_for_device)

    def model_file(self) -> bytes:
        """Unchecked, for a crash dump."""
        return dump_model(
            ModelFile(dict(self._adapter.view().tensors), self._layout.classes, self._layout.recipe)
        )

    def load(self, snapshot: Snapshot, *, with_optimizer: bool, diverged: bool) -> None:
        self._adapter.load(snapshot.tensors)
        self._loaded_at, self._largest = self._mailbox.samples, None
        self._rule.model_replaced(diverged=diverged)
        if with_optimizer:
            self._adapter.load_optimizer(snapshot.optimizer)
        if diverged and snapshot.local.outline:
            self._adapter.load_local(snapshot.local)

    def load_private(self, snapshot: Snapshot) -> None:
        if private := private_in(snapshot.local):
            self._adapter.load_local(OutlinedState(tensors=private))

    def capture(self, old: Snapshot, copier: Copier) -> Capture | guards.UnsoundError | OSError:
        """Copies the model over `old`, if it is sound. Errors are returned, as they are not the trainer's."""
        clock = self._mailbox.cpu_clock
        began, live = clock(), self._adapter.view()
        try:
            largest = guards.check_model(self._layout, live.tensors, live.joint_peak)
            self._check_leap(largest)
            guards.check_optimizer(live.optimizer, live.joint_peak)
            guards.check_local(live.local)
        except guards.UnsoundError as error:
            return error.with_traceback(None)
        try:
            stepped = self._mailbox.samples > self._loaded_at
            self._largest = largest if stepped else None
            size = (
                4 * self._layout.size
                + live.optimizer_bytes()
                + sum(each.nbytes for each in live.local.values())
            )
            return Capture(live.copy_over(old, copier), size, clock() - began, stepped)
        except OSError as error:
            return error.with_traceback(None)
        except BaseException:  # Ctrl-C, say; the copy is made again, so that the snapshot can be saved
            inconsistent, self.snapshot_inconsistent = self.snapshot_inconsistent, True
            live.copy_over(old, copier)
            self.snapshot_inconsistent = inconsistent
            raise

    def _check_leap(self, largest: float) -> None:
        """Treats a sudden growth of the weights as divergence, once. If it recurs, it is accepted."""
        try:
            guards.check_replacement(largest if self._largest is None else self._largest, largest)
        except guards.UnsoundError:
            raise guards.OutlierError(f"a weight has leapt to {largest:.3g}") from None
