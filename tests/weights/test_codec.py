import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gossipfl.weights import codec, tensor_bytes
from gossipfl.weights.packing import BLOCK, PART_BLOCKS, Part

ALL_BITS = (4, 8, 16, 32)
PART = Part(first=0, blocks=6, large=4, weights=5)
FULL = Part(0, PART_BLOCKS, PART_BLOCKS, PART_BLOCKS)


def blocks(seed, part=PART):
    return np.random.default_rng(seed).standard_normal((part.blocks, BLOCK)).astype(np.float32)


def wire(values, reference, bits, part=PART):
    return codec.to_bytes(codec.encode(part, values, reference, bits))


@given(
    st.sampled_from([4, 8, 16]), st.integers(0, 1000), st.lists(st.integers(-20, 8), min_size=6, max_size=6)
)
def test_each_block_is_within_half_a_level_of_its_own_scale(bits, seed, exponents):
    scales = np.float32(10) ** np.array(exponents, np.float32)[:, None]
    values, reference = blocks(seed) * scales, blocks(seed + 1) * scales
    decoded = codec.decode(PART, codec.from_bytes(PART, wire(values, reference, bits)), reference, PART.large)
    delta = (values - reference)[:4]
    half_level = np.abs(delta).max(axis=1, keepdims=True) / (2**bits - 2)
    assert (np.abs(decoded[:4] - delta) <= 1.02 * half_level).all()
    assert np.array_equal(decoded[4:], values[4:])


def test_32_bits_are_exact():
    values, reference = blocks(0), blocks(1)
    coded = codec.from_bytes(PART, wire(values, reference, 32))
    assert codec.decode(PART, coded, reference, 0).tobytes() == values.tobytes()
    assert np.array_equal(codec.decode(PART, coded, reference, 4)[:4], (values - reference)[:4])


@pytest.mark.parametrize("bits", ALL_BITS)
def test_unmoved_values_stay_exactly_zero_beside_one_that_moved(bits):
    reference, values = np.zeros((2, 6, BLOCK), np.float32)
    values[2, 200] = -3.5
    decoded = codec.decode(PART, codec.from_bytes(PART, wire(values, reference, bits)), reference, 4)
    np.testing.assert_allclose(decoded, values, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("bits", "ratio"), [(4, 7.7), (8, 3.9), (16, 1.98), (32, 0.99)])
def test_size_against_float32(bits, ratio):
    values = blocks(0, FULL)
    size = len(wire(values, blocks(1, FULL), bits, FULL))
    assert ratio < values.nbytes / size < 32 / bits
    assert size <= codec.MAX_PART_BYTES


@pytest.mark.parametrize("bits", ALL_BITS)
def test_blocks_equal_to_the_reference_are_left_out(bits):
    reference, values = blocks(0), blocks(0)
    values[[1, 5], 0] += 1
    coded = codec.from_bytes(PART, wire(values, reference, bits))
    assert coded.changed.tolist() == [False, True, False, False, False, True]
    assert len(coded.codes) + len(coded.exact) == 2
    assert len(wire(blocks(0, FULL), blocks(0, FULL), bits, FULL)) < 512


def test_a_difference_too_small_to_scale_is_left_for_later():
    values = np.full((6, BLOCK), 1e-42, np.float32)
    assert not codec.encode(PART, values, np.zeros_like(values), 16).changed[:4].any()


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.pop("scales"),
        lambda t: t.update(extra=t["scales"]),
        lambda t: t.update(codes8=t["codes4"]),
        lambda t: t.update(codes8=t.pop("codes4")),
        lambda t: t.update(codes0=t.pop("codes4")),
        lambda t: t.update(scales=t["scales"][:-1]),
        lambda t: t.update(scales=t["scales"].astype(np.float64)),
        lambda t: t.update(exact=t["exact"].T),
        lambda t: t.update(changed=np.zeros(1, np.uint8)),
        lambda t: t.update(changed=np.full(2, 255, np.uint8)),
    ],
)
def test_a_coding_that_does_not_fit_the_part_is_refused(change):
    tensors = tensor_bytes.load(wire(blocks(0), blocks(1), 4))
    change(tensors)
    with pytest.raises(ValueError, match=r"^it "):
        codec.from_bytes(PART, tensor_bytes.dump(tensors))


@given(st.sampled_from(ALL_BITS), st.integers(0, 300), st.integers(0, 4), st.binary(max_size=4))
def test_a_mutated_part_is_refused_or_decodes_to_the_right_shape(bits, at, removed, inserted):
    data = wire(blocks(0), blocks(1), bits)
    try:
        coded = codec.from_bytes(PART, data[:at] + inserted + data[at + removed :])
    except ValueError:
        return
    with np.errstate(all="ignore"):
        assert codec.decode(PART, coded, blocks(1), 4).shape == (6, BLOCK)


@given(st.binary())
def test_arbitrary_bytes_are_refused(data):
    with pytest.raises(ValueError):
        codec.from_bytes(PART, data)
