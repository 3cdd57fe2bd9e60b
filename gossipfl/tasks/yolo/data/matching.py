"""Finding the image that a label means, though its path was written elsewhere and file names repeat."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import FrozenSet, Iterable, Sequence

from gossipfl.data.names import tidy
from gossipfl.data.notes import Notes
from gossipfl.tasks.yolo.data.listing import split_of

_Words = FrozenSet[str]
_MAX_NAMESAKES = 100  # compared for one record, which keeps the time linear
_IMAGE_FOLDER = re.compile(r"(^|/)(jpeg|png)?(images?|imgs?)/", re.I)  # and not masks or previews
_SHORT_SPLITS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


@dataclass(frozen=True)
class Record:
    """One mention of an image."""

    written: str  # the image's path
    shown: str  # in a warning
    file: str = ""  # that lists it among others


def match_images(records: Sequence[Record], images: Sequence[str], notes: Notes) -> list[str | None]:
    """Each record's image. Of one file's records only the best fit gets an image, and a tie is no fit."""
    index = _Index(records, images)
    claims: dict[tuple[str, str], list[tuple[tuple[int, ...], int]]] = defaultdict(list)
    for number, record in enumerate(records):
        fits = sorted(index.fits(record), reverse=True)
        if not fits:
            notes.add("Skipped labels whose image is not there", record.shown)
        elif len(fits) > 1 and fits[0][0] == fits[1][0]:
            notes.add(
                "Skipped labels that fit several images; give each image a name of its own",
                f"{record.shown} ({fits[1][1]} or {fits[0][1]})",
            )
        else:
            claims[record.file, fits[0][1]].append((fits[0][0], number))
    found: list[str | None] = [None] * len(records)
    for (_, image), rivals in claims.items():
        rivals.sort(reverse=True)
        if len(rivals) == 1 or rivals[0][0] > rivals[1][0]:
            found[rivals.pop(0)[1]] = image
        notes.add(
            "Skipped labels whose image has others too; keep one for each image",
            *(f"{records[number].shown} ({image})" for _, number in rivals),
        )
    return found


def stem_of(path: str) -> str:
    return _key(posixpath.splitext(posixpath.basename(path))[0])


class _Index:
    """Tells images of one name apart by the words that the records' and the images' folders share.

    Words on one side only, such as "Annotations", "JPEGImages" or another machine's home, say nothing.
    """

    def __init__(self, records: Sequence[Record], images: Sequence[str]) -> None:
        written = {posixpath.dirname(_path(record)) for record in records}
        files = {posixpath.splitext(record.file)[0] for record in records}
        folders = set(map(posixpath.dirname, images))
        shared = _words(written | files) & _words(folders)
        self._words = {path: _words([path]) & shared for path in written | files | folders}
        self._written = {self._words[path] for path in written if path}
        self._present = {self._words[path] for path in folders}
        self._images = set(images)
        self._by_stem: dict[tuple[str, _Words | str], list[str]] = defaultdict(list)
        for image in images:
            stem, words = stem_of(image), self._words[posixpath.dirname(image)]
            keys: list[_Words | str] = ["", words, *words]
            for key in keys:
                self._by_stem[stem, key].append(image)

    def fits(self, record: Record) -> list[tuple[tuple[int, ...], str]]:
        """The images that it may mean, each after how well it fits."""
        path = _path(record)
        folder, name = posixpath.split(path)
        for base in [posixpath.dirname(record.file), *[""] * bool(folder)]:
            if (image := posixpath.normpath(posixpath.join(base, path))) in self._images:
                return [((True,), image)]
        stated = self._words[folder]
        ours = stated | self._words[posixpath.splitext(record.file)[0]]
        fits: list[tuple[tuple[int, ...], str]] = []
        for image in self._namesakes(stem_of(name), ours) or self._namesakes(_key(name), ours):
            theirs = self._words[posixpath.dirname(image)]
            # Either the record's folder is another one here, or the image's folder has its own records.
            elsewhere = folder and ((stated and stated in self._present) or theirs in self._written)
            if theirs in (ours, stated) or ((theirs < ours or ours < theirs) and not elsewhere):
                same_name = _key(posixpath.basename(image)) == _key(name)
                fit = (False, len(ours & theirs), bool(_IMAGE_FOLDER.search(image)), same_name)
                fits.append((fit, image))
        return fits

    def _namesakes(self, stem: str, words: _Words) -> list[str]:
        """Those with the same words, or else with the rarest of them."""
        sharing = (found for word in ("", *sorted(words)) if (found := self._by_stem.get((stem, word))))
        return (self._by_stem.get((stem, words)) or min(sharing, key=len, default=[]))[:_MAX_NAMESAKES]


def _path(record: Record) -> str:
    return record.written.replace("\\", "/")


def _key(name: str) -> str:
    return tidy(name).casefold()


def _words(paths: Iterable[str]) -> _Words:
    """Each folder's name, its pieces and its split: instances_val2017 meets val2017/ and valid/."""
    words: set[str] = set()
    for name in {_key(name) for path in paths for name in path.split("/")}:
        words.update((name, split_of(name), *re.split(r"[\W_]+", name)))
    return frozenset(_SHORT_SPLITS.get(word, word) for word in words if word)
