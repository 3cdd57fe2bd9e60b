"""The low-rank exchange: PowerGossip (Vogels, Karimireddy and Jaggi, 2020) in one round trip.

For each weight matrix X, a pair keeps thin bases P and Q, here with orthonormal rows. Each side sends Q X^T
and P X. Their differences U and V are those products of the gap D = Xb - Xa:

    gap = P^T V + (U - U P^T P)^T Q      Xa += s * gap      Xb -= (1 - s) * gap      P, Q = orth(U), orth(V)

Both sides work from the same rounded bytes, so the weighted mean is kept, and their next bases agree.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from typing import Collection, Iterable, Sequence

import numpy as np

from gossipfl.weights import guards, tensor_bytes
from gossipfl.weights.layout import Layout, Role, TensorSpec
from gossipfl.weights.pull import Gap, Pull, relative_gaps
from gossipfl.weights.tensor_bytes import Array, Tensors

RANK = 4
BITS = 12  # of each value of a product, which has one scale
_LEVELS = 2 ** (BITS - 1) - 1
# This much of the first, random bases is mixed into each new one. So it has full rank whatever the gap is,
# and no direction is shut out for good.
_RANDOM_PART = 1e-3
_JITTER = 1e-12 * np.eye(RANK)
_HEADER_BYTES = 1024


@dataclass(frozen=True)
class Bases:
    """P and Q by matrix. Under Q lies one fixed random row, the probe, which measures what Q misses."""

    left: Tensors
    right: Tensors


@dataclass(frozen=True)
class Projection:
    """One model, as far as an exchange looks at it."""

    by_right: Tensors  # Q X^T
    by_left: Tensors  # P X
    whole: Tensors


class Factoring:
    """Which of a layout's tensors travel as products, and which whole. Frozen weights do neither."""

    def __init__(self, layout: Layout, frozen: Collection[str] = ()) -> None:
        trained = [spec for spec in layout.tensors if spec.role is Role.WEIGHT and spec.name not in frozen]
        self.matrices = {spec.name: _sides(spec) for spec in trained if _worth_factoring(spec)}
        self.vectors = [spec for spec in trained if spec.name not in self.matrices]
        self.buffers = [spec for spec in layout.tensors if spec.role is Role.BUFFER]
        self.whole = [spec.name for spec in (*self.vectors, *self.buffers)]
        self.id = hashlib.sha256(" ".join(spec.name for spec in trained).encode()).hexdigest()[:8]
        self.shapes = [
            shape for rows, columns in self.matrices.values() for shape in ((RANK + 1, rows), (RANK, columns))
        ]
        self.sizes = np.array([math.prod(shape) for shape in self.shapes], np.int64)
        self.vector_values = sum(spec.size for spec in self.vectors)
        self.whole_values = self.vector_values + sum(spec.size for spec in self.buffers)
        self.bytes = (
            BITS * int(self.sizes.sum()) // 8 + 4 * (len(self.sizes) + self.whole_values) + _HEADER_BYTES
        )
        self.first_bases = _random_bases(self.matrices)

    def direction(self, gap: Tensors) -> Array:
        """`Gap.direction` of a dense exchange."""
        probes = self.first_bases.right
        probed = (gap[name].reshape(sides) @ probes[name][RANK] for name, sides in self.matrices.items())
        return joined([*probed, *(gap[spec.name] for spec in self.vectors)])


class LowRankMixer:
    """One side of one exchange. It raises UnsoundError rather than be made of what must not be sent."""

    def __init__(self, factoring: Factoring, bases: Bases, ours: Projection, *, dialling: bool) -> None:
        self._factoring, self._bases = factoring, bases
        self._sign = 1 if dialling else -1  # each side sees the gap from its own end
        products = joined(side[name] for name in factoring.matrices for side in (ours.by_right, ours.by_left))
        starts = np.cumsum(factoring.sizes) - factoring.sizes
        self._ours = {
            "scales": np.maximum.reduceat(np.abs(products), starts) if len(starts) else products,
            "whole": joined(ours.whole[name] for name in factoring.whole),
        }
        self._our_peak = self._check(self._ours)
        steps = np.repeat(np.maximum(self._ours["scales"], 1e-30) / _LEVELS, factoring.sizes)
        self._ours["products"] = _packed(np.rint(products / steps).astype(np.int16))

    def encode(self) -> bytes:
        return tensor_bytes.dump(self._ours)

    def absorb(self, data: bytes, share: float) -> tuple[Pull, Gap, Bases]:
        """Also returns the pair's next bases. Raises ValueError if the peer's `data` is bad."""
        factoring, ours, theirs = self._factoring, self._ours, tensor_bytes.load(data)
        if _form(theirs) != _form(ours):
            raise ValueError("it does not hold this model's products")
        guards.check_proportion(self._our_peak, self._check(theirs), np.zeros(0))
        our_products, edge = self._decoded(ours), factoring.vector_values
        products, vectors = (
            self._decoded(theirs) - our_products,
            theirs["whole"][:edge] - ours["whole"][:edge],
        )
        seen, unseen, our_norm = _square(vectors), 0.0, _square(ours["whole"][:edge])
        pull = Pull(
            share,
            split(vectors * np.float32(share), factoring.vectors),
            split(theirs["whole"][edge:], factoring.buffers),
        )
        first, following, probed = factoring.first_bases, Bases({}, {}), []
        gaps, own = self._blocks(products), self._blocks(our_products)
        for (name, (_, columns)), u, v, x in zip(factoring.matrices.items(), gaps[::2], gaps[1::2], own[::2]):
            p, q, probe = self._bases.left[name], self._bases.right[name][:RANK], first.right[name][RANK]
            rest = u[:RANK] - (u[:RANK] @ p.T) @ p
            left, right = np.concatenate([p, rest]), np.concatenate([v, q])
            probed.append((right @ probe) @ left)
            seen += _square(v) + _square(rest)
            unseen += columns * _square(u[RANK] - probed[-1])
            our_norm += columns * _square(x[RANK])
            pull.left[name], pull.right[name] = left * np.float32(share), right
            following.left[name] = _next_basis(self._sign * u[:RANK], first.left[name])
            rows = _next_basis(self._sign * v, first.right[name][:RANK])
            following.right[name] = np.concatenate([rows, probe[None]])
        size, distance, norm = map(math.sqrt, (seen, seen + unseen, our_norm))
        statistics = relative_gaps(ours["whole"][edge:], theirs["whole"][edge:])
        return pull, Gap(size, distance, norm, joined([*probed, vectors]), statistics), following

    def _check(self, side: Tensors) -> float:
        edge = self._factoring.vector_values
        guards.check(side["whole"][edge:], guards.MAX_BUFFER, "a buffer")
        return max(
            guards.check(each, guards.MAX_WEIGHT, "a weight")
            for each in (side["scales"], side["whole"][:edge])
        )

    def _decoded(self, side: Tensors) -> Array:
        steps = np.repeat(side["scales"] / np.float32(_LEVELS), self._factoring.sizes)
        return _unpacked(side["products"])[: steps.size] * steps

    def _blocks(self, flat: Array) -> list[Array]:
        pieces = np.split(flat, np.cumsum(self._factoring.sizes))
        return [piece.reshape(shape) for piece, shape in zip(pieces, self._factoring.shapes)]


def joined(arrays: Iterable[Array]) -> Array:
    with np.errstate(over="ignore"):  # an overflow becomes infinity, which the guard then reports
        flat = np.concatenate([np.zeros(0, np.float32), *(each.reshape(-1) for each in arrays)])
        return flat.astype(np.float32, copy=False)


def split(flat: Array, specs: Sequence[TensorSpec]) -> Tensors:
    views, start = {}, 0
    for spec in specs:
        end = start + spec.size
        views[spec.name], start = flat[start:end].reshape(spec.shape), end
    return views


def _packed(codes: Array) -> Array:
    """Each two codes as three bytes: the high byte of either, and then both low halves."""
    a, b = np.resize(codes, (2, (codes.size + 1) // 2))
    return np.stack([a >> 4, b >> 4, (a & 15) << 4 | b & 15]).astype(np.uint8)


def _unpacked(packed: Array) -> Array:
    low = packed[2].astype(np.int16)
    return (packed[:2].view(np.int8).astype(np.int16) << 4 | np.stack([low >> 4, low & 15])).reshape(-1)


def _sides(spec: TensorSpec) -> tuple[int, int]:
    """A convolution counts as its outputs by the rest."""
    return spec.shape[0], spec.size // spec.shape[0]


def _worth_factoring(spec: TensorSpec) -> bool:
    return len(spec.shape) > 1 and spec.size > 0 and spec.size > 2 * RANK * sum(_sides(spec))


def _random_bases(matrices: dict[str, tuple[int, int]]) -> Bases:
    rng, bases = np.random.RandomState(0), Bases({}, {})  # its stream is the same in every NumPy
    for name, (rows, columns) in matrices.items():
        probe = rng.choice([-1, 1], (1, columns)).astype(np.float32) / np.float32(math.sqrt(columns))
        bases.left[name] = _orthonormal(rng.standard_normal((RANK, rows)))
        bases.right[name] = np.concatenate([_orthonormal(rng.standard_normal((RANK, columns))), probe])
    return bases


def _next_basis(product: Array, random: Array) -> Array:
    wide = product.astype(np.float64)
    wide /= math.sqrt(_square(wide)) or 1.0
    return _orthonormal(wide + _RANDOM_PART * random)


def _orthonormal(rows: Array) -> Array:
    """By Cholesky, whose result is unique. That of a QR decomposition differs between LAPACK builds."""
    return (np.linalg.inv(np.linalg.cholesky(rows @ rows.T + _JITTER)) @ rows).astype(np.float32)


def _square(array: Array) -> float:
    return float(np.vdot(array, array))


def _form(side: Tensors) -> dict[str, object]:
    return {name: (array.dtype, array.shape) for name, array in side.items()}
