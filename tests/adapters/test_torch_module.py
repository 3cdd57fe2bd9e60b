import math

import pytest
import torch
from torch import nn

from gossipfl.adapters.factory import adapt
from gossipfl.errors import UsageError
from gossipfl.weights import guards
from gossipfl.weights.layout import Layout
from gossipfl.weights.packing import Packing
from tests.adapters.helpers import assert_mixing_averages, assert_same, mix, pulls, roles
from tests.adapters.models import convnet, each_device, holding

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|Lazy modules|torch.jit)")


def seen(model):
    return adapt(model, None)


@each_device
def test_batch_norm_statistics_are_mixed_and_its_counter_is_kept(device):
    model = convnet(1).to(device)
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    assert_mixing_averages(seen(model), seen(convnet(3)))
    counter = model[1].num_batches_tracked
    assert (counter.shape, counter.dtype, counter.item()) == ((), torch.int64, 1)
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == addresses


@each_device
def test_steps_during_a_transfer_are_kept_and_a_variance_stays_positive(device):
    ours, theirs = (holding(var=torch.tensor([value])).to(device) for value in (100.0, 1.0))
    expected = (ours.weight + theirs.weight).detach() / 2 + 3
    _, pull, _ = pulls(seen(ours), seen(theirs))
    ours.weight.data += 3
    ours.var.fill_(2)
    seen(ours).apply(pull)
    assert torch.allclose(ours.weight, expected) and ours.var.item() == 1.5


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_a_snapshot_is_a_copy_and_restores_every_bit(device, dtype):
    model = convnet(1).to(device, dtype)
    adapter = seen(model)
    snapshot = adapter.tensors()
    assert snapshot["0.weight"].dtype == ("float64" if dtype is torch.float64 else "float32")
    adapter.load(seen(convnet(2)).tensors())
    assert model[1].num_batches_tracked == 2
    adapter.load(snapshot)
    for name, expected in convnet(1).to(device, dtype).state_dict().items():
        assert torch.equal(model.state_dict()[name], expected)


@each_device
@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 4e-3), ("float16", 5e-4), ("float64", 1e-6)])
def test_a_node_of_another_float_type_mixes_with_a_float32_one(device, dtype, error):
    model = convnet(1).to(device, getattr(torch, dtype))
    assert_mixing_averages(seen(model), seen(convnet(2)), error)
    assert model[0].weight.dtype == model[1].running_var.dtype == getattr(torch, dtype)


def test_a_channels_last_node_gets_the_same_result_as_a_plain_one():
    plain, model = convnet(1), convnet(1).to(memory_format=torch.channels_last)
    for each in (plain, model):
        mix(seen(each), seen(convnet(2)))
    assert_same(seen(model).tensors(), seen(plain).tensors())
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def compiled(model):
    if not hasattr(torch, "compile"):
        pytest.skip("this torch has no compile")
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "parallel": nn.DataParallel,
    "compiled": compiled,
    "both": lambda model: compiled(nn.DataParallel(model)),
    "one layer": lambda model: nn.Sequential(nn.DataParallel(model[0]), *model[1:]),
    "scripted": torch.jit.script,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=list(WRAPPERS))
def test_a_wrapped_model_has_the_plain_layout_and_files(wrap):
    wrapped = seen(wrap(convnet(1)))
    assert_mixing_averages(wrapped, seen(convnet(2)))
    plain = convnet(3)
    plain.load_state_dict({name: torch.from_numpy(array) for name, array in wrapped.tensors().items()})
    assert_same(seen(plain).tensors(), wrapped.tensors())


def test_a_layer_that_happens_to_be_called_module_keeps_its_name():
    assert set(roles(seen(nn.ModuleDict({"module": nn.Linear(1, 1)})))) == {"module.weight", "module.bias"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_frozen_weights_and_constant_buffers_stay_bit_identical(dtype):
    values = torch.linspace(0.1, 0.9, 300, dtype=torch.float64).to(dtype)
    a, b = (holding(backbone=nn.Parameter(values.clone(), False), table=values.clone()) for _ in range(2))
    mix(seen(a), seen(b))
    assert all(torch.equal(tensor, values) for tensor in (a.backbone, b.backbone, a.table, b.table))


def test_freezing_a_layer_does_not_change_the_layout():
    assert seen(convnet(1).requires_grad_(False)).specs == seen(convnet(1)).specs


def tied():
    model = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 40))
    model[1].weight = model[0].weight
    return model


KINDS = {
    "tied": tied,
    "layer used twice": lambda: nn.Sequential(*[nn.BatchNorm1d(3), nn.Linear(3, 3)] * 2),
    "lstm": lambda: nn.LSTM(8, 16, num_layers=2, bidirectional=True),
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(20, 20)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(20, 20)),
    "parametrized": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(20, 20)),
    "sparse embedding": lambda: nn.Embedding(40, 8, sparse=True),
    "complex": lambda: holding(z=nn.Parameter(torch.randn(200, dtype=torch.complex64))),
    "scalar and empty": lambda: holding(t=nn.Parameter(torch.randn(())), a=torch.zeros(0), b=torch.zeros(0)),
    "expanded buffer": lambda: holding(grid=torch.randn(3).expand(4, 3), ids=torch.arange(3).expand(2, 3)),
}


@each_device
@pytest.mark.parametrize("make", KINDS.values(), ids=list(KINDS))
def test_every_kind_of_layer_is_averaged_and_restored(make, device):
    torch.manual_seed(0)
    adapter = seen(make().to(device))
    snapshot = adapter.tensors()
    assert_mixing_averages(adapter, seen(make()))
    adapter.load(snapshot)
    assert_same(adapter.tensors(), snapshot)


@each_device
@pytest.mark.parametrize("kind", ["lstm", "weight norm", "spectral norm"])
def test_layers_that_cache_their_weights_compute_with_the_mixed_ones(kind, device):
    a, b = (KINDS[kind]().to(device).eval() for _ in range(2))
    x = torch.ones(2, 1, 8 if kind == "lstm" else 20, device=device)
    assert not torch.allclose(a(x)[0], b(x)[0], atol=1e-3)
    mix(seen(a), seen(b))
    assert torch.allclose(a(x)[0], b(x)[0], rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_an_attention_mask_is_saved_but_not_mixed(fill):
    mask = torch.full((3, 3), fill).triu(1)
    a, b = (seen(holding(mask=mask.clone(), keep=mask == 0)) for _ in range(2))
    mix(a, b)
    assert roles(a) == {"bias": "weight", "weight": "weight", "mask": "unmixed", "keep": "unmixed"}
    assert a.tensors()["mask"].tolist() == mask.tolist()


def test_a_constant_is_mixed_only_if_the_guards_would_pass_it():
    def role(tensor):
        return roles(seen(holding(constant=tensor)))["constant"]

    factors = torch.tensor([0.99, 1.01])
    assert [role(guards.MAX_BUFFER * each) for each in factors] == ["buffer", "unmixed"]
    assert [role(nn.Parameter(guards.MAX_WEIGHT * each, False)) for each in factors] == ["weight", "unmixed"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_buffer_replaced_in_forward_is_followed(mode):
    model = holding(mean=torch.zeros(2))
    adapter = seen(model)
    with mode():
        model.mean = model.mean + 4 + 0 * model.bias
    mix(adapter, seen(holding(mean=torch.zeros(2))))
    assert model.mean.tolist() == [2, 2]
    adapter.load(seen(holding(mean=torch.ones(2))).tensors())
    assert model.mean.tolist() == [1, 1]


def test_a_buffer_that_changed_shape_is_named_rather_than_broadcast():
    model = holding(cache=torch.zeros(3))
    adapter = seen(model)
    model.cache = torch.zeros(1)
    with pytest.raises(UsageError, match=r'"cache".*\[3\].*\[1\]'):
        mix(adapter, seen(holding(cache=torch.zeros(3))))


@each_device
def test_a_model_moved_and_cast_after_joining_is_followed(device):
    model = convnet(1)
    adapter = seen(model)
    model.to(device, torch.float64)
    assert_mixing_averages(adapter, seen(convnet(2)))
    assert_same(seen(model).tensors(), adapter.tensors())


def test_a_pull_between_forward_and_backward_does_not_upset_autograd():
    model = convnet(1)
    loss = model(torch.randn(5, 4, 4, 4)).sum()
    mix(seen(model), seen(convnet(2)))
    loss.backward()
    assert model[3].bias.grad.tolist() == [5, 5]


def test_lazy_and_meta_modules_are_refused_with_the_cure():
    lazy = nn.LazyLinear(2)
    with pytest.raises(UsageError, match="Run one forward pass"):
        seen(lazy)
    lazy(torch.ones(3))
    assert seen(lazy).tensors()["weight"].shape == (2, 3)
    with pytest.raises(UsageError, match="meta device"):
        seen(nn.Linear(2, 2, device="meta"))


def test_extra_state_and_sparse_buffers_are_left_out_with_a_note():
    class Extra(nn.Linear):
        def get_extra_state(self):
            return {"vocabulary": ["a"]}

    def make():
        model = Extra(2, 2)
        model.register_buffer("graph", torch.eye(2).to_sparse())
        return seen(model)

    assert make().notes == ['Not dense tensors, so neither shared nor saved: "_extra_state", "graph".']
    assert_mixing_averages(make(), make())


def test_reading_a_model_leaves_its_buffers_resizable():
    model = nn.BatchNorm1d(2)
    adapt(model, None).tensors()
    assert len(model.running_mean.resize_(100)) == 100


def test_a_snapshot_taken_in_inference_mode_does_not_spoil_later_ones():
    model = nn.Linear(2, 2, bias=False)
    adapter = adapt(model, None)
    packing = Packing(Layout(adapter.specs))
    flat = packing.zeros()
    with torch.inference_mode():
        adapter.read_into(packing, flat)
    model.weight = nn.Parameter(torch.full((2, 2), 3.0))
    adapter.read_into(packing, flat)
    assert flat.sum() == 12


def test_a_variance_past_float16s_range_stays_finite_there_and_a_mask_stays_infinite():
    def make(variance):
        return holding(var=torch.tensor([variance]), mask=torch.tensor([-math.inf]))

    model, theirs = make(1.0).half(), make(1e6)
    for take in (lambda: seen(model).load(seen(theirs).tensors()), lambda: mix(seen(model), seen(theirs))):
        take()
        assert (model.var.item(), model.mask.item()) == (65504, -math.inf)


def test_a_tensor_that_is_gone_after_joining_is_named():
    model = convnet(1)
    adapter = seen(model)
    model[1] = nn.Identity()
    with pytest.raises(UsageError, match=r'"1.weight" was in the model at the start and is gone'):
        adapter.tensors()
