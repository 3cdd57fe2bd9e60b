"""What one reading of the data hands to the next, and what a watching node skips where another refuses."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Iterable, Sequence, TypeVar

from gossipfl.data.files import Signature, signature
from gossipfl.data.names import fold, quoted, union_classes
from gossipfl.data.notes import Notes
from gossipfl.data.recipe import CLASSIFY, Recipe
from gossipfl.protocol.records import MAX_CLASS_CHARS, MAX_CLASSES
from gossipfl.weights.tensor_bytes import Array

T = TypeVar("T")


class Reading:
    """Lives as long as the process, so that an unchanged file is read only once."""

    def __init__(
        self,
        *,
        watching: bool = False,
        scoring: bool = False,
        pinned: Sequence[str] = (),
        task: str = CLASSIFY,
    ) -> None:
        self.task = task
        self.watching = watching
        self.scoring = scoring  # nothing is to be trained on
        self._pinned = pinned  # by --classes
        # Of the model, if there is one yet: a watching node skips the files that do not fit it.
        self.classes: Sequence[str] = ()
        self.recipe: Recipe | None = None
        self.pixels: dict[bytes, Array] = {}  # by the file's hash; views of the arrays being trained on
        self.tables: dict[tuple[str, Signature], str] = {}  # why each file was skipped; empty if it was used
        self._files: dict[str, tuple[Signature, Any]] = {}

    def cached(self, path: Path, read: Callable[[Path], T]) -> T:
        """What `read` returned, for as long as the file stays the same. An exception is not kept."""
        now, then = signature(path), self._files.get(str(path))
        if then is None or then[0] != now:
            then = self._files[str(path)] = now, read(path)
        found: T = then[1]
        return found

    def keep_only(self, paths: Iterable[Path]) -> None:
        self._files = {path: self._files[path] for path in map(str, paths) if path in self._files}

    def knows(self, names: Iterable[str]) -> set[str]:
        """Those of the names that are classes of the model."""
        known = set(map(fold, self.classes))
        return {name for name in names if fold(name) in known}

    def skipped_classes(self, labels: Iterable[str], notes: Notes) -> set[str]:
        names = union_classes([labels]) if self.watching else ()
        if self._pinned:
            pinned = set(map(fold, self._pinned))
            skipped = [name for name in names if fold(name) not in pinned]
            notes.add("Skipped classes that --classes lacks", *map(quoted, skipped))
            return set(skipped)
        known = self.knows(names)
        long = [name for name in names if len(name) > MAX_CLASS_CHARS]
        notes.add(f"Skipped classes with names of over {MAX_CLASS_CHARS} characters", *map(quoted, long))
        new = [name for name in names if name not in known and len(name) <= MAX_CLASS_CHARS]
        excess = new[max(MAX_CLASSES - len(self.classes), 0) :]
        notes.add(f"Skipped classes past the limit of {MAX_CLASSES:,}", *map(quoted, excess))
        return {*long, *excess}
