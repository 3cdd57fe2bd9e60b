import numpy as np

from gossipfl.weights.layout import Layout, Role, TensorSpec
from gossipfl.weights.mixing import Mixer, Terms
from gossipfl.weights.packing import Packing


def layout_of(weights, buffers=None, unmixed=None, **rest):
    """Each argument maps names to shapes."""
    groups = ((weights, Role.WEIGHT), (buffers, Role.BUFFER), (unmixed, Role.UNMIXED))
    specs = [TensorSpec(name, tuple(shape), role) for g, role in groups for name, shape in (g or {}).items()]
    return Layout(tuple(sorted(specs, key=lambda spec: spec.name)), **rest)


def views(packing, flat):
    return {slot.spec.name: slot.view(flat) for slot in packing.slots}


def random_flat(packing, seed, scale=1.0):
    rng, flat = np.random.default_rng(seed), packing.zeros()
    for slot in packing.slots:
        slot.view(flat)[...] = scale * rng.standard_normal(slot.spec.shape)
    return flat


class Side:
    """One node of a pair that is joined in memory."""

    def __init__(self, layout, seed):
        self.packing = Packing(layout)
        self.flat = random_flat(self.packing, seed)
        self.tensors = views(self.packing, self.flat)
        self.reference = self.packing.zeros()
        self.sent = 0

    def mixer(self, bits=4, *, dialling=True, share=0.5):
        terms = Terms(bits, dialling, share)
        return Mixer(self.packing, self.flat.copy(), self.reference, terms)

    def apply(self, pull):
        for name, amount in pull.weights.items():
            self.tensors[name] += amount
        for name, theirs in pull.buffers.items():
            self.tensors[name] += pull.share * (theirs - self.tensors[name])


def exchange(a, b, bits=(4, 4), share=0.5):
    """`a` dials. Returns the two pulls, which have been applied."""
    ours, theirs = a.mixer(bits[0], share=share), b.mixer(bits[1], dialling=False, share=share)
    a.sent = b.sent = 0
    for index in range(len(a.packing.parts)):
        from_a, from_b = ours.encode(index), theirs.encode(index)
        a.sent, b.sent = a.sent + len(from_a), b.sent + len(from_b)
        ours.absorb(index, from_b)
        theirs.absorb(index, from_a)
    a.apply(ours.pull())
    b.apply(theirs.pull())
    return ours.pull(), theirs.pull()
