import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gossipfl.weights.packing import BLOCK, PART_BLOCKS, Packing
from tests.weights.helpers import layout_of, views

shapes = st.lists(st.sampled_from([0, 1, 3, 16, 17, 255, 256, 257]), max_size=2)
layouts = st.builds(layout_of, *(st.dictionaries(st.sampled_from(n), shapes) for n in ("abcde", "fgh", "ij")))


@given(layouts)
def test_every_mixed_value_has_a_place_of_its_own(layout):
    packing = Packing(layout)
    uses = packing.zeros()
    for view in views(packing, uses).values():
        view += 1
    mixed = {spec.name: spec.shape for spec in layout.tensors if spec.name not in "ij"}
    assert {name: view.shape for name, view in views(packing, uses).items()} == mixed
    assert np.count_nonzero(uses) == uses.sum() == sum(np.prod(shape) for shape in mixed.values())


@given(layouts)
def test_a_quantised_block_holds_one_large_weight_and_buffers_lie_apart(layout):
    packing = Packing(layout)
    owners = packing.zeros()
    for name, view in views(packing, owners).items():
        view[...] = ord(name)
    sizes = {spec.name: spec.size for spec in layout.tensors}
    for part in packing.parts:
        for index, block in enumerate(part.view(owners)):
            names = {chr(int(code)) for code in np.unique(block) if code}
            assert names <= set("abcde" if index < part.weights else "fgh")
            if index < part.large:
                assert len(names) == 1 and sizes[names.pop()] >= BLOCK
            elif index < part.weights:
                assert all(sizes[name] < BLOCK for name in names)


def test_parts_cover_a_large_model_exactly_once():
    packing = Packing(layout_of({"w": (2 * PART_BLOCKS * BLOCK + 1,), "b": (3,)}, {"var": (5,)}))
    assert [(part.first, part.blocks, part.large, part.weights) for part in packing.parts] == [
        (0, PART_BLOCKS, PART_BLOCKS, PART_BLOCKS),
        (PART_BLOCKS, PART_BLOCKS, PART_BLOCKS, PART_BLOCKS),
        (2 * PART_BLOCKS, 3, 1, 2),
    ]
    assert packing.size == (2 * PART_BLOCKS + 3) * BLOCK


def test_a_scalar_takes_one_value_and_an_empty_tensor_none():
    packing = Packing(layout_of({"empty": (0, 4), "scalar": ()}))
    flat = packing.zeros()
    views(packing, flat)["scalar"][...] = 7
    assert flat.tolist() == [7] + [0] * (BLOCK - 1)
    assert Packing(layout_of({"empty": (0,)})).parts == []
