"""Which samples are held out. A sample keeps its side, or a model would be scored on what it was trained on.

A new sample's side follows from a hash, so that it survives even the loss of the state folder. What was
decided is stored too, by a hash of the sample's content, because three rules depend on the other samples:
copies stay together, each class has some to train on, and each class that can spare one has a score.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterable

import msgspec
import numpy as np

from gossipfl.data.split import HELD_OUT_ONE_IN
from gossipfl.errors import UsageError
from gossipfl.store.files import write_atomically
from gossipfl.weights.tensor_bytes import Array

HOLD_OUT_FILE = "holdout.msgpack"
FORMAT = 1
MAX_ABSENT = 1_000_000  # samples that have gone and may return, at 9 bytes each
NEW, TRAINED, HELD = -1, 0, 1
_MIN_TO_SPARE = 5  # samples of a class
# A sample is common if it has this many copies, and their number times their share of all is this much: 10
# copies in 1,000, or 100 in 100,000. It is then one of a few cases that recur, and no duplicate. Its copies
# are divided, since the model would otherwise never learn that case.
_COMMON_COPIES, _COMMON_WEIGHT = 3, 0.1


def hashes(contents: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(hashlib.sha256(content).digest()[:8] for content in contents), "<u8")


def mixed(keys: Array, other: Array) -> Array:
    """A hash of each key with a number, by SplitMix64's finaliser. Stored hold-outs rest on it."""
    x = keys + (other.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x


def numbered(keys: Array) -> Array:
    """A hash of its own for each copy of a key."""
    return mixed(keys, _copy_numbers(keys))


def drawn(keys: Array) -> Array:
    """A mask over the tenth of all hashes that are held out."""
    return np.asarray(keys % np.uint64(HELD_OUT_ONE_IN) == 0)


def among(keys: Array, others: Array) -> Array:
    """`np.isin`, by sorting: NumPy's own builds a hash table, which slows down once it outgrows the cache."""
    found, order, known = np.zeros(len(keys), bool), np.argsort(keys), np.sort(others)
    if len(known):
        found[order] = known[np.searchsorted(known[:-1], keys[order])] == keys[order]
    return found


def inherited(sides: Array, origins: Array | None) -> Array:
    """`sides`, where a new sample follows the others of its origin. If they are divided, it is trained on."""
    if origins is None:
        return sides
    trained, held = (among(origins, origins[sides == side]) for side in (TRAINED, HELD))
    return np.select([sides != NEW, trained, held], [sides, TRAINED, HELD], NEW)


def complete(keys: Array, labels: Array, sides: Array, proposed: Array, origins: Array | None) -> Array:
    """The mask of held-out samples: `sides` where they are known, and else as proposed, within the rules.

    `origins` has one index for all samples that were made from one original, as a photo's augmented copies.
    """
    _, first, group, copies = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    common = copies >= max(_COMMON_COPIES, (_COMMON_WEIGHT * len(keys)) ** 0.5)
    leader = np.where(common[group] | (sides != NEW)[first[group]], np.arange(len(keys)), first[group])
    if origins is not None:
        leader = _connected(leader, origins)
        sides = inherited(sides, leader)
    new = sides == NEW
    held = np.where(new, proposed[leader], sides == HELD)

    def count(mask: Array) -> Array:
        return np.bincount(labels[mask], minlength=labels.max(initial=0) + 1)

    for label in np.flatnonzero((count(held) == 0) & (count(new) >= _MIN_TO_SPARE)):
        candidates = np.flatnonzero(new & (labels == label))
        held[leader == leader[candidates[np.argmin(keys[candidates])]]] = True
    untrained = new & (count(~held) == 0)[labels]
    return np.asarray(held & ~among(leader, leader[untrained]))


@dataclass(frozen=True, eq=False)
class HoldOut:
    """The side of each sample that this device has seen, the latest first."""

    keys: Array = field(default_factory=lambda: np.empty(0, "<u8"))
    held: Array = field(default_factory=lambda: np.empty(0, bool))

    def sides(self, keys: Array) -> Array:
        """HELD, TRAINED or NEW for each. A further copy joins the others, if they are together."""
        order = np.argsort(self.keys, kind="stable")
        known, held = self.keys[order], np.append(self.held[order], False)
        start, end = np.searchsorted(known, keys), np.searchsorted(known, keys, "right")
        held_before = np.append(0, np.cumsum(held))
        together = (end > start) & ((held_before[end] - held_before[start]) % np.maximum(end - start, 1) == 0)
        own = start + _copy_numbers(keys)
        return np.where((own < end) | together, held[np.where(own < end, own, start)], NEW)

    def updated(self, keys: Array, held: Array) -> HoldOut:
        absent = np.flatnonzero(~among(self.keys, keys))[:MAX_ABSENT]
        return HoldOut(np.concatenate([keys, self.keys[absent]]), np.concatenate([held, self.held[absent]]))

    def write(self, path: Path) -> None:
        """Raises OSError."""
        stored = _Stored(FORMAT, self.keys.astype("<u8").tobytes(), self.held.tobytes())
        write_atomically(path, msgspec.msgpack.encode(stored))

    @classmethod
    def read(cls, path: Path) -> HoldOut | None:
        """None if there is no such file. Raises ValueError if it is damaged."""
        try:
            stored = msgspec.msgpack.decode(path.read_bytes(), type=_Stored)
        except FileNotFoundError:
            return None
        except (OSError, RecursionError, msgspec.DecodeError) as error:
            raise ValueError(error) from None
        if stored.format > FORMAT:
            raise UsageError(f"{path} is from a newer gossipfl. Upgrade to use it.")
        if len(stored.keys) != 8 * len(stored.held):
            raise ValueError("its lists differ in length")
        return cls(np.frombuffer(stored.keys, "<u8"), np.frombuffer(stored.held, np.uint8) > 0)


class _Stored(msgspec.Struct):
    """A hold-out as its file holds it."""

    format: int
    keys: bytes = b""
    held: bytes = b""


def _copy_numbers(keys: Array) -> Array:
    """How many equal keys come before each."""
    order = np.argsort(keys, kind="stable")
    numbers, ordered = np.empty(len(keys), np.int64), keys[order]
    numbers[order] = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    return numbers


def _connected(*groupings: Array) -> Array:
    """For each sample, the first one to which a chain of shared groups leads."""
    leader = np.arange(len(groupings[0]))
    while True:
        before = leader
        for groups in groupings:
            first = np.full(len(leader), len(leader))
            np.minimum.at(first, groups, leader)
            leader = first[groups]
        if np.array_equal(leader, before):
            return leader
