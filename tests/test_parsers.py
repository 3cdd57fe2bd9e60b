"""What holds for every parser: valid input comes back, and any other gets the documented error."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import MAX_COUNT, Lineage
from gossipfl.store.checkpoints import Checkpoint, Totals, checkpoint_pieces, parse_checkpoint
from gossipfl.store.model_file import ModelFile, dump_model, parse_model
from gossipfl.weights import codec, tensor_bytes
from gossipfl.weights.snapshot import OutlinedState, Snapshot
from tests.fuzz import PART, TARGETS, framed
from tests.protocol.helpers import finished, places, trained
from tests.store.helpers import contents, plain
from tests.weights.helpers import layout_of

PARSERS = {
    "part": lambda data: codec.from_bytes(PART, data),
    "model": parse_model,
    "checkpoint": parse_checkpoint,
}
ODD_VALUES = [None, True, -1, 0, 2**63, 2**64 - 1, 1e308, "", "C64", "\ud800", [], [0, 2**62], [0] * 99, {}]

names = st.text(max_size=4)
counts = st.integers(0, MAX_COUNT)
shapes = arrays.array_shapes(min_dims=0, min_side=0, max_dims=2, max_side=2)
tensors = st.dictionaries(
    names, arrays.arrays(st.sampled_from(["f4", "f8", "i8", "?"]), shapes, elements=st.booleans()), max_size=2
)


@given(tensors, st.lists(names, max_size=2).map(tuple), names, counts)
def test_model_files_and_checkpoints_come_back_equal(held, classes, text, count):
    data = dump_model(ModelFile(held, classes, text))
    model = parse_model(data)
    assert (plain(model.tensors), model.classes, model.recipe) == (plain(held), classes, text)
    assert tensor_bytes.declared_size(data) == len(data)

    saved = Checkpoint(
        layout_of(
            {}, unmixed={name: array.shape for name, array in held.items()}, classes=classes, recipe=text
        ),
        finished(trained(Provenance(Lineage(round=count)), f=count), "ab"),
        Totals(count, count, count, count / 7),
        Snapshot(held, OutlinedState(text, held)),
    )
    assert contents(parse_checkpoint(b"".join(checkpoint_pieces(saved)))) == contents(saved)


@pytest.mark.parametrize("target", TARGETS)
@given(
    which=st.integers(0, 15),
    at=st.integers(0, 2000),
    removed=st.integers(0, 3),
    inserted=st.binary(max_size=3),
)
def test_mutated_bytes_get_only_the_documented_error(target, which, at, removed, inserted):
    check, seeds = TARGETS[target]
    data = seeds[which % len(seeds)]
    at %= len(data)
    check(data[:at] + inserted + data[at + removed :])


def changed(text, values):
    """The JSON with each value in each place, also in any JSON that it holds as text."""
    tree = json.loads(text)
    for parent, key in list(places(tree)):
        old = parent[key]
        inner = changed(old, values) if isinstance(old, str) and old.startswith("{") else []
        for parent[key] in (*values, *inner):
            yield json.dumps(tree)
        parent[key] = old


@pytest.mark.parametrize("target", [*PARSERS, "samples"])
def test_an_odd_value_in_any_field_of_a_header_gets_only_the_documented_error(target):
    check, (seed, *_) = TARGETS[target]
    PARSERS.get(target, tensor_bytes.load)(framed(seed))  # or nothing past the first check would be tried
    header, _, body = seed.partition(b"\n")
    for text in changed(header, ODD_VALUES):
        check(text.encode() + b"\n" + body)


def test_an_odd_value_in_a_checkpoint_of_format_1_gets_only_the_documented_error():
    header, _, body = TARGETS["checkpoint"][1][1].partition(b"\n")
    assert parse_checkpoint(framed(header + b"\n" + body)).migrated
    for text in changed(header, [None, -1, 0, MAX_COUNT, 1e308, "", "f" * 64, {}]):
        TARGETS["checkpoint"][0](text.encode() + b"\n" + body)


def test_an_odd_value_in_a_versions_record_is_passed_over_or_can_be_used():
    check, (seed,) = TARGETS["version"]
    for text in changed(seed, [None, -1, 0, MAX_COUNT, 1e300, "", "../a", []]):
        check(text.encode())


@pytest.mark.parametrize("parse", PARSERS.values(), ids=list(PARSERS))
@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_is_refused_by_name(parse, protocol):
    for payload in ({"w": np.ones(3)}, np.ones(3), [1.0]):
        with pytest.raises(ValueError, match="is a pickle"):
            parse(pickle.dumps(payload, protocol))


@pytest.mark.parametrize("key", ["gossipfl", "gossipfl_checkpoint"])
def test_a_description_nested_too_deeply_is_damaged(key):
    data = tensor_bytes.dump({}, {key: '{"format": 1, "later": ' + "[" * 10**5 + "]" * 10**5 + "}"})
    with pytest.raises(ValueError, match="description is damaged"):
        (parse_model if key == "gossipfl" else parse_checkpoint)(data)
