import numpy as np

from gossipfl.weights.layout import Layout
from gossipfl.weights.low_rank import Factoring, LowRankMixer
from gossipfl.weights.mixing import Mixer, Terms
from gossipfl.weights.packing import Packing


def pulls(a, b):
    """What an exact exchange between two adapters of equal weight would hand to each."""
    assert a.specs == b.specs
    packing, mixers = Packing(Layout(a.specs)), []
    for adapter in (a, b):
        flat = packing.zeros()
        adapter.read_into(packing, flat)
        mixers.append(Mixer(packing, flat, packing.zeros(), Terms(32, adapter is a, 0.5)))
    for index in range(len(packing.parts)):
        for mixer, data in zip(reversed(mixers), [mixer.encode(index) for mixer in mixers]):
            mixer.absorb(index, data)
    return packing, mixers[0].pull(), mixers[1].pull()


def low_rank_pulls(a, b):
    factoring = Factoring(Layout(a.specs), a.frozen())
    bases = factoring.first_bases
    ours, theirs = (
        LowRankMixer(factoring, bases, each.project(factoring, bases), dialling=each is a) for each in (a, b)
    )
    return ours.absorb(theirs.encode(), 0.5)[0], theirs.absorb(ours.encode(), 0.5)[0]


def mix(a, b):
    _, pull_a, pull_b = pulls(a, b)
    a.apply(pull_a)
    b.apply(pull_b)


def roles(adapter):
    return {spec.name: spec.role.value for spec in adapter.specs}


def assert_same(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert actual[name].shape == array.shape
        np.testing.assert_allclose(actual[name], array, rtol=tolerance, atol=tolerance, err_msg=name)


def assert_mixing_averages(a, b, tolerance=1e-6):
    ours, theirs = a.tensors(), b.tensors()
    mean = {name: (ours[name] + theirs[name]) / 2 for name in ours if ours[name].dtype.kind == "f"}
    mix(a, b)
    assert_same(a.tensors(), {**ours, **mean}, tolerance)
    assert_same(b.tensors(), {**theirs, **mean}, tolerance)
