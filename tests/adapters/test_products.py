"""What the low-rank exchange, the trend and the shared moments do to a live model."""

import numpy as np
import pytest
import torch
from torch import nn

from gossipfl.adapters.factory import adapt
from gossipfl.weights import moments
from gossipfl.weights.layout import Layout
from gossipfl.weights.low_rank import Factoring
from gossipfl.weights.pull import Pull
from tests.adapters.helpers import assert_same, low_rank_pulls
from tests.adapters.models import each_device


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(8, 24, 3), nn.Linear(40, 30))


@each_device
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-4), (torch.float16, 2e-3), (torch.float64, 1e-4)]
)
def test_a_torch_model_moves_as_its_arrays_do_even_under_autocast(device, memory_format, dtype, error):
    module, peer = (
        adapt(network(1).to(device, dtype, memory_format=memory_format), None),
        adapt(network(2), None),
    )
    arrays, before = adapt(module.tensors(), None), module.tensors()
    for adapter in (module, arrays):
        with torch.autocast("cpu"):
            adapter.apply(low_rank_pulls(adapter, peer)[0])
    assert_same(module.tensors(), arrays.tensors(), error)
    assert np.abs(module.tensors()["0.weight"] - before["0.weight"]).max() > 0.01


def test_a_frozen_weight_is_neither_read_nor_changed():
    a, b = network(1), network(2)
    for model in (a, b):
        model[0].requires_grad_(False)
    pull, _ = low_rank_pulls(adapt(a, None), adapt(b, None))
    assert {*pull.left, *pull.weights} == {"1.weight", "1.bias"}


@pytest.mark.parametrize("kind", ["torch", "arrays"])
def test_the_trend_carries_on_our_own_steps_and_no_pull(kind):
    module = nn.Linear(1, 1, bias=False)
    weight = module.weight.data.zero_().numpy()
    adapter = adapt(module if kind == "torch" else {"weight": weight}, None)
    adapter.extrapolate(0.5)
    weight += 2
    adapter.apply(Pull(0.5, {"weight": np.full((1, 1), 100, np.float32)}))
    adapter.extrapolate(0.5)
    assert weight.item() == pytest.approx(103)
    adapter.extrapolate(0.5)
    assert weight.item() == pytest.approx(103.5)
    adapter.end_extrapolation()
    adapter.extrapolate(0.5)
    assert weight.item() == pytest.approx(103.5)


class Adam:
    def __init__(self, gradient, steps):
        self.model = nn.Linear(40, 30)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.adapter = adapt(self.model, self.optimizer)
        self.factoring = Factoring(Layout(self.adapter.specs))
        self.model.weight.grad, self.model.bias.grad = gradient, gradient[:, 0].clone()
        for _ in range(steps):
            self.optimizer.step()

    def sent(self):
        return moments.encode(self.factoring, self.adapter.second_moments(self.factoring))

    def take(self, data):
        self.adapter.apply_to_moments(moments.pull_between(self.factoring, self.sent(), data, 0.5))
        state = self.optimizer.state[self.model.weight]
        return state["exp_avg_sq"] / (1 - 0.999 ** float(state["step"]))


def test_second_moments_meet_half_way_whatever_the_two_step_counts():
    gradient = torch.outer(torch.linspace(1, 2, 30), torch.linspace(1e-4, 3e-4, 40))
    shared = Adam(gradient, 3).take(Adam(3 * gradient, 50).sent())
    assert torch.allclose(shared, 5 * gradient**2, rtol=0.03, atol=0)


def test_second_moments_stay_positive_and_a_peer_with_none_changes_nothing():
    torch.manual_seed(0)
    gradient = torch.randn(30, 40) ** 3
    assert (Adam(gradient, 3).take(Adam(0 * gradient, 3).sent()) >= 0.49 * gradient**2).all()
    for peer in (Adam(gradient, 0), Adam(gradient * float("nan"), 1), Adam(gradient, 3)):
        assert torch.allclose(Adam(gradient, 3).take(peer.sent()), gradient**2, rtol=1e-3, atol=1e-5)
    with pytest.raises(ValueError, match="second moments"):
        Adam(gradient, 1).take(moments.encode(Factoring(Layout(())), {}))
