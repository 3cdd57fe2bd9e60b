import numpy as np
import pytest

from gossipfl.weights import codec, guards
from gossipfl.weights.guards import UnsoundError
from tests.weights.helpers import Side, exchange, layout_of

LAYOUT = layout_of({"big": (600,), "bias": (7,)}, {"variance": (7,)})
each_width = pytest.mark.parametrize("bits", [4, 32])


def unguarded(side, bits):
    part = side.packing.parts[0]
    return codec.to_bytes(codec.encode(part, part.view(side.flat), part.view(side.reference), bits))


def receive(side, data):
    mixer = side.mixer()
    mixer.encode(0)
    mixer.absorb(0, data)


@each_width
@pytest.mark.parametrize("name", ["big", "bias", "variance"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -1e35])
def test_one_unsound_value_is_never_kept_sent_or_accepted(bits, name, value):
    good, bad = Side(LAYOUT, 1), Side(LAYOUT, 2)
    bad.tensors[name][3] = value
    with pytest.raises(UnsoundError, match=f'"{name}" has reached'):
        guards.check_model(LAYOUT, bad.tensors)
    with pytest.raises(UnsoundError):
        bad.mixer(bits).encode(0)
    with pytest.raises(UnsoundError):
        receive(good, unguarded(bad, bits))


@each_width
@pytest.mark.parametrize("name", ["big", "bias"])
def test_weights_a_million_times_ours_are_refused_unless_ours_are_as_large(bits, name):
    ours, theirs = Side(LAYOUT, 1), Side(LAYOUT, 2)
    theirs.tensors[name] *= 1e6
    with pytest.raises(UnsoundError, match="a weight"):
        receive(ours, unguarded(theirs, bits))
    with pytest.raises(guards.OutlierError):
        receive(theirs, unguarded(ours, bits))
    ours.tensors[name] *= 1e6
    receive(ours, unguarded(theirs, bits))


@each_width
def test_huge_honest_variances_are_mixed(bits):
    a, b = Side(LAYOUT, 1), Side(LAYOUT, 2)
    a.tensors["variance"][...], b.tensors["variance"][...] = 1e18, 3e18
    guards.check_model(LAYOUT, a.tensors)
    exchange(a, b, (bits, bits))
    np.testing.assert_allclose(a.tensors["variance"], 2e18, rtol=1e-6)


def test_masks_and_empty_tensors_are_not_judged():
    layout = layout_of({"w": (2,), "empty": (0,)}, unmixed={"mask": (1,)})
    tensors = {"w": np.array([1.0, -4.0]), "empty": np.zeros(0), "mask": np.array([-np.inf])}
    guards.check_model(layout, tensors)
    with pytest.raises(UnsoundError, match='"w" has reached inf'):
        guards.check_model(layout, {**tensors, "w": np.array([1.0, -np.inf])})
