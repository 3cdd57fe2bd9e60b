"""Images in one folder per class, with or without train/ and val/ above them."""

from __future__ import annotations

import hashlib
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

import numpy as np

from gossipfl.data.files import SPLIT_NAMES, TRAIN_NAMES, validation_name
from gossipfl.data.holdout import HoldOut, drawn
from gossipfl.data.images import pixels
from gossipfl.data.names import name_hash, quoted, tidy
from gossipfl.data.notes import Notes
from gossipfl.data.reading import Reading
from gossipfl.data.recipe import Recipe
from gossipfl.data.source import Data, Source, usual_spellings
from gossipfl.data.split import Share
from gossipfl.data.summary import Summary
from gossipfl.errors import UsageError
from gossipfl.weights.tensor_bytes import Array

_TINY = Recipe("images", "cnn", 1, 1)
PROBED_IMAGES = 64  # that decide the typical size and colour


@dataclass(frozen=True)
class _File:
    """What is known of an image file without its pixels."""

    digest: bytes  # of the file, not the pixels: JPEG decoders differ between machines
    size: tuple[int, int] | None = None  # None if its header cannot be read
    grey: bool = False


class ImageFolder(Source):
    """A data set of image files, labelled by their folders."""

    kind = "images"

    def __init__(
        self, root: Path, files: Sequence[str], share: Share, notes: Notes, reading: Reading
    ) -> None:
        notes.add("Skipped files that are not images", *(f for f in files if not pixels.is_image_name(f)))
        paths = [name.split("/") for name in files if pixels.is_image_name(name)]
        depth, train, val = _arrange(paths, notes)
        if not train:
            raise UsageError(
                f"The images in {root} are not in class folders. Arrange them as CLASS/image.jpg, "
                "or as train/CLASS/image.jpg and val/CLASS/image.jpg."
            )
        paths = train + val
        self._reading = reading
        found = [_look_at(root / "/".join(path), reading) for path in paths]
        labels = _class_names([path[depth] for path in paths], notes)
        skipped = reading.skipped_classes(labels, notes)
        if reading.watching:  # a class stays for good, so a broken file must not bring one
            new = set(labels) - skipped - reading.knows(set(labels))
            for path, label in zip(paths, labels):
                if label in new and _decode(root, "/".join(path), _TINY, notes) is not None:
                    new.remove(label)
            skipped |= new
        kept = [i for i, label in enumerate(labels) if label not in skipped]
        if not kept:
            raise UsageError(" ".join([f"Found no image to train on in {root}.", *notes.lines()]))
        super().__init__(root, [labels[i] for i in kept], share, notes)
        if len(self.classes) == 1 and not reading.scoring:
            notes.add(
                "Found only one class folder; the other classes must come from peers", quoted(self.classes[0])
            )
        self._paths, self._depth = [paths[i] for i in kept], depth
        self._files = [found[i] for i in kept]
        self._photos, self._origins = _photos(["/".join(path[depth + 1 :]) for path in self._paths])
        self._given = (np.array(kept) >= len(train), f"{val[0][depth - 1]}/") if val else None
        sizes, self._channels = self._probe()
        self._size = statistics.median_high(max(size) for size in sizes)
        shape = "{}x{} images".format(*sizes[0]) if len(set(sizes)) == 1 else "images of mixed sizes"
        self._samples = f"{'grey' if self._channels == 1 else 'colour'} {shape}"
        self.divide(HoldOut())

    def summary(self) -> str:
        return Summary(self.kind, self._size, self._channels).to_json()

    def _hashes(self, recipe: Recipe | None) -> Array:
        return np.frombuffer(b"".join(file.digest[:8] for file in self._files), "<u8")

    def _propose(self, sides: Array) -> tuple[Array, str]:
        # By the name within the class, which stays when an image is relabelled, or saved anew.
        return _drawn_by_name(self._photos), "by file name"

    def _released_hold_out(self) -> Array:
        held = _drawn_by_name(["/".join(path[self._depth :]) for path in self._paths])
        return held & np.isin(self._labels, self._labels[~held])

    def _probe(self) -> tuple[list[tuple[int, int]], int]:
        shuffled = (self._files[i] for i in np.random.RandomState(0).permutation(len(self._files)))
        probed = [(file.size, file.grey) for file in shuffled if file.size][:PROBED_IMAGES]
        if not probed:
            example = quoted("/".join(self._paths[0]))
            raise UsageError(f"None of the images in {self.path} can be read, such as {example}.")
        return [size for size, _ in probed], 1 if all(grey for _, grey in probed) else 3

    def _load(self, recipe: Recipe, y: Array) -> Data:
        train_x, train = self._pixels(self._train, recipe)
        if len(self._train) and not len(train):
            raise UsageError(f"None of the training images in {self.path} can be read. Copy them again.")
        val_x, val = self._pixels(self._val, recipe)
        digests = [self._files[sample].digest for sample in (*train, *val)]
        self._reading.pixels = dict(zip(digests, (*train_x, *val_x)))
        data_id = self._fingerprint(train, digests[: len(train)])
        return Data(train_x, y[train], val_x, y[val], data_id, self._sample_ids(train))

    def _pixels(self, samples: Array, recipe: Recipe) -> tuple[Array, Array]:
        """The images that can be read, and which those are."""
        x = pixels.allocate(len(samples), recipe.imgsz, recipe.channels)
        kept: list[int] = []
        last = self._reading.recipe or recipe
        known = self._reading.pixels if (last.crop, last.bicubic) == (recipe.crop, recipe.bicubic) else {}
        for sample in samples:
            name, file = "/".join(self._paths[sample]), self._files[sample]
            image = known.get(file.digest)
            if image is None or image.shape != recipe.input_shape:
                image = _decode(self.path, name, recipe, self.warnings)
                if image is not None and _look_at(self.path / name, self._reading) != file:
                    self.warnings.add("Skipped images that changed while they were read", name)
                    continue
            if image is not None:
                if recipe.channels == 1 and not file.grey:
                    self.warnings.add("Turned colour images grey, as the model takes one channel", name)
                x[len(kept)] = image
                kept.append(sample)
        return x[: len(kept)], np.array(kept, np.int64)


def _drawn_by_name(names: Sequence[str]) -> Array:
    return drawn(np.array([name_hash(name) for name in names], np.uint64))


def _photos(names: Sequence[str]) -> tuple[list[str], Array | None]:
    """The name of each file's photo, and its first file if any is a copy: Roboflow's are NAME.rf.HASH."""
    photos = [name.partition(".rf.")[0] for name in names]
    first: dict[str, int] = {}
    origins = [i if photo == names[i] else first.setdefault(photo, i) for i, photo in enumerate(photos)]
    return photos, np.array(origins) if first else None


def _look_at(path: Path, reading: Reading) -> _File:
    try:
        return reading.cached(path, _read_header)
    except pixels.UnreadableImage:  # reported by load
        return _File(hashlib.sha256(bytes(path)).digest())


def _read_header(path: Path) -> _File:
    with pixels.opened(path) as image:
        return _File(hashlib.sha256(path.read_bytes()).digest(), image.size, image.mode in pixels.GREY_MODES)


def _decode(root: Path, name: str, recipe: Recipe, notes: Notes) -> Array | None:
    try:
        with pixels.opened(root / name) as image:
            return pixels.conform(image, recipe.imgsz, recipe.channels, recipe.crop, recipe.bicubic)
    except pixels.UnreadableImage as error:
        notes.add("Skipped unreadable images", f"{name} ({error})")
        return None


def _arrange(paths: list[list[str]], notes: Notes) -> tuple[int, list[list[str]], list[list[str]]]:
    """How deep the class folders lie, then the training and the validation images."""
    level = _split_level(paths)
    depth = 0 if level is None else level + 1
    notes.add(
        "Skipped images that are in no class folder", *("/".join(p) for p in paths if len(p) <= depth + 1)
    )
    paths = [path for path in paths if len(path) > depth + 1]
    folders = {path[level or 0].lower() for path in paths}
    if level is None:
        # A competition's train/ and test/ are not classes, though "valid" may be one, beside "invalid".
        return depth, [] if folders <= set(SPLIT_NAMES) and folders != {"valid"} else paths, []
    val = validation_name(folders)
    unused = sorted({path[level] + "/" for path in paths if path[level].lower() not in (*TRAIN_NAMES, val)})
    notes.add("Left out folders that are neither the training nor the validation set", *unused)
    train = [path for path in paths if path[level].lower() in TRAIN_NAMES]
    return depth, train, [path for path in paths if path[level].lower() == val]


def _split_level(paths: Sequence[Sequence[str]]) -> int | None:
    """Where train/ lies: at the top, or inside the lone folder that unpacking an archive leaves."""
    for level in range(3):
        inside = [path for path in paths if len(path) > level + 1]
        train = [path for path in inside if path[level].lower() in TRAIN_NAMES]
        # A folder "train" that holds its images directly is a class, like "bus".
        if 2 * sum(len(path) > level + 2 for path in train) > len(train):
            return level
        if len({path[level] for path in inside}) != 1:
            break
    return None


def _class_names(folders: Sequence[str], notes: Notes) -> list[str]:
    # A name that is not UTF-8 could not be sent to peers.
    names = {
        folder: tidy(folder.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace"))
        for folder in dict.fromkeys(folders)
    }
    usual = usual_spellings(names.values(), notes)
    return [usual[names[folder]] for folder in folders]
