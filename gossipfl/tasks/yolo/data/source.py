"""A node's detection set over time. Under --watch, no state of the files is an error."""

from __future__ import annotations

import contextlib
import threading
from pathlib import Path
from typing import Callable, Iterator

from gossipfl.data.names import some_quoted
from gossipfl.data.notes import Notes
from gossipfl.data.split import Share
from gossipfl.data.watch import Watcher
from gossipfl.errors import UsageError
from gossipfl.observe.logs import Log
from gossipfl.tasks.yolo.classes import with_names
from gossipfl.tasks.yolo.data.detection_set import DetectionSet, images_written_to
from gossipfl.tasks.yolo.data.formats import paths_to_watch
from gossipfl.tasks.yolo.data.reader import DetectionReader


class DetectionSource:
    """Gives the set with the model's class ids, at the start and for each later round.

    Each fault is logged once. An image that arrives under --watch is left out until its label file has
    come too, where it would otherwise be learned as showing no object.
    """

    def __init__(self, file: Path, share: Share, log: Log, *, watch: bool) -> None:
        """Without `watch`, raises UsageError at once if the set is of no use."""
        self.watches = watch
        self._reader, self._share, self._log = DetectionReader(file, share), share, log
        self._at_start = None if watch else self._reader.read()
        self._watcher: Watcher | None = None
        self._changed = threading.Event()
        self._background: set[Path] | None = None
        self._notes, self._failure = Notes(), ""

    def need_outlines(self) -> None:
        """For a model that has turned out to segment."""
        self._reader = DetectionReader(self._reader.file, self._share, outlines=True)
        self._at_start = None if self.watches else self._reader.read()

    @contextlib.contextmanager
    def watching(self, on_change: Callable[[], object]) -> Iterator[None]:
        def changed() -> None:
            self._changed.set()
            on_change()

        with contextlib.ExitStack() as stack:
            if self.watches:
                self._watcher = stack.enter_context(Watcher(paths_to_watch(self._reader.file), changed))
            yield

    def first(self, classes: tuple[str, ...], resolved: Path) -> DetectionSet:
        """`classes` are the stored model's, if any, and `resolved` is where its last set was written."""
        data, self._at_start = self._at_start, None
        if data:
            self._log_notes(data)
            return data.for_classes(with_names(classes, data.classes) or data.classes)
        self._background = images_written_to(resolved)
        return self.when_usable(classes)

    def when_usable(self, classes: tuple[str, ...]) -> DetectionSet:
        while not (data := self._read(classes, "This node waits until that changes.")):
            self._background = self._background or set()
            self._changed.wait()
        return data

    def again(self, classes: tuple[str, ...]) -> DetectionSet | None:
        """None if the set is of no use now."""
        return self._read(classes, "This node goes on with the data that it had.")

    def _read(self, classes: tuple[str, ...], otherwise: str) -> DetectionSet | None:
        self._changed.clear()
        file = self._reader.file
        if self._watcher:
            self._watcher.watch(paths_to_watch(file))
        try:
            data = self._reader.read(self._background)
            joined = with_names(classes, data.classes)
            if joined is None:
                raise UsageError(
                    f"The classes of {file} ({some_quoted(data.classes)}) cannot be matched by name with the "
                    f"model's ({some_quoted(classes)}). To start a new model, run with --fresh."
                )
        except UsageError as error:
            if self._failure != f"{error} {otherwise}":
                self._failure = f"{error} {otherwise}"
                self._log.warning("data not usable", detail=self._failure)
            return None
        if self.watches:
            self._background = {image.path for image in (*data.train, *data.val) if not len(image.boxes)}
        self._failure = ""
        self._log_notes(data)
        return data.for_classes(joined)

    def _log_notes(self, data: DetectionSet) -> None:
        for line in data.notes.since(self._notes).lines():
            self._log.warning("data", detail=line)
        self._notes = data.notes
