import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gossipfl.weights.mixing import checksums, first_reference
from gossipfl.weights.packing import BLOCK, PART_BLOCKS
from tests.weights.helpers import Side, exchange, layout_of, random_flat

WEIGHTS = {"big": (30, 41), "backbone": (40, 256), "bias": (7,), "scalar": ()}
LAYOUT = layout_of(WEIGHTS, {"variance": (300,)})
widths = st.sampled_from([4, 8, 16, 32])
shares = st.sampled_from([0.0, 1.0]) | st.floats(0, 1)


def pair(layout=LAYOUT):
    return Side(layout, 1), Side(layout, 2)


def train(side, seed):
    side.flat += random_flat(side.packing, seed, 0.1)


@given(st.lists(st.tuples(widths, widths, shares), min_size=1, max_size=3))
def test_exchanges_keep_the_weighted_mean_and_leave_identical_references(rounds):
    a, b = pair()
    for seed, (ours, theirs, share) in enumerate(rounds):
        train(a, seed)
        train(b, seed + 10)
        before = {name: (1 - share) * a.tensors[name] + share * b.tensors[name] for name in a.tensors}
        exchange(a, b, (ours, theirs), share)
        for name, mean in before.items():
            np.testing.assert_allclose(
                (1 - share) * a.tensors[name] + share * b.tensors[name], mean, atol=2e-6
            )
        assert a.reference.tobytes() == b.reference.tobytes()
        assert np.isfinite(a.reference).all()
        a, b = b, a


def test_at_32_bits_both_land_on_the_weighted_mean_across_several_parts():
    a, b = pair(layout_of({"w": (PART_BLOCKS * BLOCK + 300,), "b": (3,)}, {"v": (3,)}))
    mean = 0.75 * a.flat + 0.25 * b.flat
    exchange(a, b, (32, 32), share=0.25)
    for flat in (a.flat, b.flat, a.reference):
        np.testing.assert_allclose(flat, mean, atol=1e-6)


@pytest.mark.parametrize("bits", [(4, 4), (4, 32), (16, 8)])
def test_what_quantising_loses_is_made_up_by_later_exchanges(bits):
    a, b = pair()
    mean = 0.7 * a.flat + 0.3 * b.flat
    exchange(a, b, bits, 0.3)
    assert np.abs(a.flat - b.flat).max() > 1e-3
    for _ in range(6):
        exchange(a, b, bits, 0.3)
    for side in (a, b):
        np.testing.assert_allclose(side.flat, mean, atol=1e-5)


@pytest.mark.parametrize("follower_dials", [True, False])
def test_a_follower_copies_and_changes_nothing_on_the_other_side(follower_dials):
    follower, source = pair()
    original = source.flat.copy()
    for _ in range(6):
        exchange(follower, source, share=1.0) if follower_dials else exchange(source, follower, share=0.0)
    assert np.array_equal(source.flat, original)
    np.testing.assert_allclose(follower.flat, original, atol=1e-5)


@pytest.mark.parametrize("bits", [(4, 4), (32, 4)])
def test_a_frozen_tensor_stays_bit_identical_and_is_sent_only_once(bits):
    a, b = pair()
    b.tensors["backbone"][...] = frozen = a.tensors["backbone"].copy()
    small_a, small_b = pair(layout_of({k: v for k, v in WEIGHTS.items() if k != "backbone"}, {"v": (300,)}))
    for x, y in ((a, b), (small_a, small_b)):
        exchange(x, y, (32, 32), 0.3)
        for _ in range(3):
            x.tensors["big"] += 0.1
            y.tensors["big"] -= 0.2
            exchange(x, y, bits, 0.3)
    assert a.tensors["backbone"].tobytes() == b.tensors["backbone"].tobytes() == frozen.tobytes()
    assert a.sent <= small_a.sent + 32 and b.sent <= small_b.sent + 32


def test_a_pull_carries_the_peers_exact_buffers_and_our_share():
    a, b = pair()
    for _ in range(2):  # the second time, both are at the reference, so none travel
        ours, theirs = a.tensors["variance"].copy(), b.tensors["variance"].copy()
        pull_a, pull_b = exchange(a, b, share=0.25)
        assert (pull_a.share, pull_b.share) == (0.25, 0.75)
        assert np.array_equal(pull_a.buffers["variance"], theirs)
        assert np.array_equal(pull_b.buffers["variance"], ours)
        a.flat[...] = b.flat[...] = a.reference


def test_at_a_first_contact_tensors_that_both_hold_alike_do_not_travel():
    a, b = pair()
    b.tensors["backbone"][...] = frozen = a.tensors["backbone"].copy()
    sums = [checksums(side.packing, side.flat) for side in (a, b)]
    a.reference, b.reference = (first_reference(side.packing, side.flat, *sums) for side in (a, b))
    exchange(a, b, (16, 16))
    assert a.sent < frozen.nbytes / 4 and a.tensors["backbone"].tobytes() == frozen.tobytes()
    np.testing.assert_allclose(a.flat, b.flat, atol=1e-3)
