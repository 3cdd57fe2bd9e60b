import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gossipfl.adapters.factory import adapt
from gossipfl.weights import guards, tensor_bytes
from gossipfl.weights.layout import Layout
from gossipfl.weights.low_rank import RANK, Factoring, LowRankMixer

SHAPES = {"convolution": (24, 8, 3, 3), "matrix": (50, 70), "thin": (3, 90), "bias": (7,), "empty": (0, 4)}


class Pair:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.a = {name: self.rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
        self.b = {name: array.copy() for name, array in self.a.items()}
        self.adapters = [adapt(model, None) for model in (self.a, self.b)]
        self.factoring = Factoring(Layout(self.adapters[0].specs))
        self.bases = [self.factoring.first_bases] * 2

    def part(self, scale=0.1):
        for array in self.b.values():
            array += scale * self.rng.standard_normal(array.shape, np.float32)

    def mixers(self):
        return [
            LowRankMixer(self.factoring, bases, each.project(self.factoring, bases), dialling=dialling)
            for each, bases, dialling in zip(self.adapters, self.bases, (True, False))
        ]

    def exchange(self, share=0.5):
        ours, theirs = self.mixers()
        assert len(ours.encode()) <= self.factoring.bytes
        pulls, gaps, self.bases = zip(
            ours.absorb(theirs.encode(), share), theirs.absorb(ours.encode(), 1 - share)
        )
        for adapter, pull in zip(self.adapters, pulls):
            adapter.apply(pull)
        return gaps[0]

    def distance(self):
        return np.sqrt(sum(np.sum((self.a[name] - self.b[name]) ** 2) for name in SHAPES))


@given(st.integers(0, 99), st.lists(st.sampled_from([0.0, 1.0]) | st.floats(0, 1), min_size=1, max_size=4))
def test_exchanges_keep_the_weighted_mean_narrow_the_gap_and_leave_the_same_bases(seed, shares):
    pair = Pair(seed)
    for share in shares:
        pair.part()
        means = {name: (1 - share) * pair.a[name] + share * pair.b[name] for name in SHAPES}
        before = pair.distance()
        gap = pair.exchange(share)
        for name, mean in means.items():
            np.testing.assert_allclose((1 - share) * pair.a[name] + share * pair.b[name], mean, atol=1e-5)
        assert pair.distance() ** 2 == pytest.approx(before**2 - gap.seen**2, rel=0.01)
        assert gap.distance == pytest.approx(before, rel=0.3)
        for name in pair.factoring.matrices:
            for side in ("left", "right"):
                ours, theirs = (getattr(bases, side)[name][:RANK] for bases in pair.bases)
                np.testing.assert_allclose(np.abs(ours @ theirs.T), np.eye(RANK), atol=0.01)
                np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_the_bases_find_the_direction_in_which_two_models_keep_parting():
    pair = Pair()
    drift = (pair.rng.standard_normal((50, 2)) @ pair.rng.standard_normal((2, 70))).astype(np.float32) / 100
    for _ in range(4):
        pair.b["matrix"] += drift
        pair.exchange()
    assert pair.distance() < 0.05 * np.linalg.norm(drift)


def test_a_gap_of_full_rank_closes_in_the_end():
    pair = Pair()
    pair.part()
    before = pair.distance()
    for _ in range(60):
        pair.exchange()
    assert pair.distance() < 0.05 * before


def test_equal_models_stay_bit_identical_and_keep_bases_of_full_rank():
    pair = Pair()
    for _ in range(3):
        assert pair.exchange().distance == 0
    assert all(np.array_equal(pair.a[name], Pair().a[name]) for name in SHAPES)
    left = pair.bases[0].left["matrix"]
    np.testing.assert_allclose(left @ left.T, np.eye(RANK), atol=1e-4)


@pytest.mark.parametrize("name", ["matrix", "bias"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_bad_weights_are_never_sent(name, value):
    pair = Pair()
    pair.a[name][3] = value
    with pytest.raises(guards.UnsoundError):
        pair.mixers()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda sent: {**sent, "scales": sent["scales"] * np.float32("nan")},
        lambda sent: {**sent, "scales": sent["scales"] * np.float32(1e6)},
        lambda sent: {**sent, "whole": sent["whole"] + np.float32("inf")},
        lambda sent: {**sent, "products": sent["products"][1:]},
        lambda sent: {"whole": sent["whole"]},
    ],
)
def test_bad_products_are_refused(spoil):
    ours, theirs = Pair().mixers()
    with pytest.raises(ValueError, match=r"has reached|does not hold"):
        ours.absorb(tensor_bytes.dump(spoil(tensor_bytes.load(theirs.encode()))), 0.5)
