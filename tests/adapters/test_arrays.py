import subprocess
import sys

import numpy as np
import pytest

from gossipfl.adapters.factory import adapt
from gossipfl.errors import UsageError
from gossipfl.weights import tensor_bytes
from gossipfl.weights.snapshot import OutlinedState
from tests.adapters.helpers import assert_mixing_averages, assert_same, mix, roles


def model(seed, dtype="f4"):
    rng = np.random.default_rng(seed)
    return {
        "w": rng.standard_normal((30, 20)).astype(dtype).T,
        "b": np.array(seed, dtype),
        "none": np.zeros((0, 3), dtype),
        "steps": np.array([seed]),
    }


@pytest.mark.parametrize(("dtype", "tolerance"), [("f2", 2e-3), ("f4", 1e-6), ("f8", 1e-6), (">f4", 1e-6)])
def test_float_arrays_are_averaged_in_place_and_integers_left_alone(dtype, tolerance):
    ours = model(1, dtype)
    before, adapter = dict(ours), adapt(ours, None)
    assert_mixing_averages(adapter, adapt(model(2), None), tolerance)
    assert all(ours[name] is before[name] for name in ours)
    assert (ours["b"], ours["steps"]) == (1.5, 1)
    stored = tensor_bytes.load(tensor_bytes.dump(adapter.tensors()))
    assert stored["w"].tobytes() == adapter.tensors()["w"].tobytes()


def test_arrays_replaced_by_the_training_loop_are_followed():
    ours = model(1)
    adapter = adapt(ours, None)
    ours["w"], ours["b"] = ours["w"] - 1, ours["b"] + 5
    assert_mixing_averages(adapter, adapt(model(2), None))
    assert ours["b"] == 4


def test_one_array_under_two_names_gets_the_pull_once():
    zeros, fours = np.zeros(3), np.full(3, 4.0)
    adapter = adapt({"b": zeros, "a": zeros}, None)
    mix(adapter, adapt({"a": fours, "b": fours}, None))
    assert roles(adapter) == {"a": "weight", "b": "unmixed"}
    assert zeros.tolist() == fours.tolist() == [2, 2, 2]


def test_a_snapshot_is_a_copy_and_loads_back_in_place():
    ours = model(1)
    adapter, w = adapt(ours, None), ours["w"]
    snapshot = adapter.tensors()
    w += 1
    ours["steps"] += 1
    adapter.load(snapshot)
    assert_same({**ours, "w": w}, model(1))


def test_an_array_that_changed_shape_is_named_rather_than_broadcast():
    ours = {"b": np.zeros(3)}
    adapter = adapt(ours, None)
    ours["b"] = np.zeros(1)
    with pytest.raises(UsageError, match=r'"b".*\[3\].*\[1\]'):
        mix(adapter, adapt({"b": np.ones(3)}, None))


@pytest.mark.parametrize(
    ("given", "optimizer", "message"),
    [
        ([np.zeros(1)], None, "not list"),
        ({0: np.zeros(1)}, None, "keys must be strings"),
        ({"w": [1.0]}, None, r'model\["w"\] is list'),
        ({"w": np.zeros(1, complex)}, None, "complex128"),
        ({"w": np.broadcast_to(1.0, 3)}, None, "read-only"),
        ({"w": np.zeros(1)}, object(), "only with a torch.nn.Module"),
    ],
)
def test_what_cannot_be_averaged_is_refused_with_the_reason(given, optimizer, message):
    with pytest.raises(UsageError, match=message):
        adapt(given, optimizer)


def test_a_torch_optimizers_state_is_refused():
    adapter = adapt(model(1), None)
    adapter.load_optimizer(adapter.optimizer_state())
    with pytest.raises(ValueError, match="no optimizer"):
        adapter.load_optimizer(OutlinedState("[{}]"))


def test_arrays_need_no_torch():
    code = (
        "import sys, numpy; from gossipfl.adapters.factory import adapt;"
        "adapt({'w': numpy.zeros(1)}, None).tensors(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_array_that_is_gone_after_joining_is_named():
    model = {"w": np.ones(3)}
    adapter = adapt(model, None)
    model.clear()
    with pytest.raises(UsageError, match='"w" was in the model at the start and is gone'):
        adapter.tensors()
