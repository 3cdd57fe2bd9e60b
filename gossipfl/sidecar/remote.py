"""A trainer and its model in another process, as the node sees them.

A change to the model is sent at once, and the trainer makes it at its next step. A read of the model waits
for that step. Both keep their order, so a pull is still applied before the next snapshot is taken.
"""

from __future__ import annotations

from concurrent.futures import Future
from pathlib import Path
from typing import Callable, Mapping, TypeVar

from gossipfl.adapters.base import skipped_notes
from gossipfl.adapters.mixing import MixingAdapter
from gossipfl.errors import UsageError
from gossipfl.node.mailbox import Mailbox, TrainerAwayError
from gossipfl.sidecar.connection import TrainerConnection
from gossipfl.sidecar.messages import Report, StateHeader
from gossipfl.sidecar.proxies import DenseProxy, ProductsProxy
from gossipfl.weights.snapshot import Copier, LiveView, OutlinedState, Snapshot
from gossipfl.weights.tensor_bytes import Array, Tensors, under

T = TypeVar("T")


class RemoteMailbox(Mailbox):
    """The sidecar's serving thread stands in for the trainer, and takes the steps that it reports."""

    def __init__(self, connection: TrainerConnection) -> None:
        super().__init__()
        self._connection = connection
        self._followed = Report()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future = super().submit(job)
        self._connection.wake()
        return future

    def interrupt(self, error: Exception) -> None:
        """Raises `error` in the trainer's thread, wherever that waits. Any thread may call it."""

        def job() -> None:
            raise error

        self.submit(job)

    def run_jobs(self) -> None:
        """Every wait comes by here, so this is where Ctrl-C is raised."""
        self._connection.raise_if_interrupted()
        super().run_jobs()

    def _wait_for_pull(self) -> None:
        """The client does the waiting."""

    def stop_following(self, samples: int) -> None:
        """Takes the trainer's last count. No job here can leave its model inconsistent, unless it is lost."""
        self.samples, self.inconsistent = max(samples, self.samples), self._connection.is_lost()

    def follow(self, report: Report, samples: int) -> None:
        """Takes the steps reported since the last call as one, and runs the jobs that wait."""
        last, self._followed = self._followed, report
        self.cpu_seconds += report.cpu_seconds - last.cpu_seconds if last.steps else 0
        try:
            if report.steps > last.steps or (last.steps and self.paused):
                self.step(max(samples - self.samples, 0), report.steps - last.steps)
            self.run_jobs()
        except TrainerAwayError:
            self.inconsistent = False  # only a look at the model waits, and that changes nothing


class RemoteModel(MixingAdapter[DenseProxy]):
    """The `Adapter` of the trainer's model. To the client, an empty optimizer state means its first one."""

    def __init__(self, connection: TrainerConnection) -> None:
        model = connection.hello.model
        super().__init__((ProductsProxy if model.multiplies else DenseProxy)(connection))
        self.specs = tuple(sorted(model.tensors, key=lambda spec: spec.name))
        self.notes = skipped_notes(model.skipped)
        self.on_cpu, self.base_hashes, self._has_local = model.on_cpu, model.base, model.has_local
        self.loads = 0
        self.set_read_timeout = self._model.set_read_timeout
        self._connection = connection
        self._first: Tensors = {}
        self._kept: Snapshot | None = None

    def read_first(self) -> tuple[StateHeader, Tensors, bytes]:
        """The first read, with the resume token that an earlier sidecar has left with the trainer."""
        header, arrays = self._connection.read("first", None)
        self._first = self._model.checked(arrays, self.specs)
        return header, self._first, arrays["standing"].tobytes() if "standing" in arrays else b""

    def keep_live(self, snapshot: Snapshot) -> None:
        """Resuming from `snapshot` will leave the live model alone: that has trained on from it."""
        self._kept = snapshot

    def tensors(self) -> Tensors:
        first, self._first = self._first, {}
        return first or dict(self.view().tensors)

    def view(self) -> LiveView:
        header, arrays = self._model.read("all")
        tensors = self._model.checked(arrays, self.specs)
        return LiveView(
            tensors,
            header.outline,
            under("optimizer/", arrays),
            header.local_outline,
            under("local/", arrays),
        )

    def gpu_copier(self) -> Copier:
        raise UsageError("A sidecar has no GPU to keep snapshots on. Choose --snapshots-on ram or disk.")

    def load(self, tensors: Mapping[str, Array]) -> None:
        if not (self._kept and tensors is self._kept.tensors):
            self.loads += 1
            self._connection.send("load", dict(tensors))

    def optimizer_state(self) -> OutlinedState:
        return OutlinedState()

    def load_optimizer(self, state: OutlinedState) -> None:
        kept, self._kept = self._kept, None
        if not (kept and state is kept.optimizer):
            self._connection.send("load_optimizer", dict(state.tensors), outline=state.outline)

    def local_state(self) -> OutlinedState:
        if not self._has_local:
            return OutlinedState()
        header, arrays = self._model.read("local")
        return OutlinedState(header.local_outline, under("local/", arrays))

    def load_local(self, state: OutlinedState) -> None:
        self._connection.send("load_local", dict(state.tensors), outline=state.outline)

    def after_version(self, peft_folder: Path) -> str:
        """The trainer shows the warning itself."""
        self._connection.send("after_version", folder=str(peft_folder))
        return ""
