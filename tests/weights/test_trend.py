import numpy as np
import pytest

from gossipfl.weights.mixing import Mixer, Terms
from tests.weights.helpers import Side, exchange, layout_of


@pytest.mark.parametrize("bits", [4, 32])
def test_the_trend_adds_its_part_of_the_pairs_movement_to_weights_alone(bits):
    layout = layout_of({"big": (600,), "bias": (7,), "frozen": (300,)}, {"mean": (7,)})
    a, b = Side(layout, 1), Side(layout, 1)
    exchange(a, b, (32, 32))
    before = {name: array.copy() for name, array in a.tensors.items()}
    for side, step in ((a, 1), (b, 3)):
        for name in ("big", "bias", "mean"):
            side.tensors[name] += step

    a.next_reference = a.packing.zeros()
    mixer = Mixer(a.packing, a.flat.copy(), a.reference, a.next_reference, Terms(bits, True, 0.5, trend=0.25))
    mixer.encode(0)
    mixer.absorb(0, b.mixer(bits, dialling=False).encode(0))
    a.apply(mixer.pull())
    for name, moved in (("big", 2.5), ("bias", 2.5), ("mean", 2), ("frozen", 0)):
        np.testing.assert_allclose(a.tensors[name] - before[name], moved, atol=1e-5)
