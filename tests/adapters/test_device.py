"""The node's jobs on a model that is not on the CPU: right values, no mixed devices, and few waits."""

import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from gossipfl.adapters import torch_module
from gossipfl.adapters.factory import adapt
from gossipfl.adapters.portable import torch_arrays
from gossipfl.adapters.portable.sharing import Unshared
from gossipfl.adapters.portable.torch_module import TorchModel
from gossipfl.node.mailbox import Mailbox
from gossipfl.node.model.live import LiveModel
from gossipfl.sidecar.client.commands import CommandHandler
from gossipfl.sidecar.wire import Message
from gossipfl.store.spill import spilled
from gossipfl.weights import moments
from gossipfl.weights.layout import Layout
from gossipfl.weights.low_rank import Factoring
from gossipfl.weights.snapshot import Snapshot, copied
from tests.adapters.helpers import assert_same, low_rank_pulls, pulls

if torch.__version__ < "2.4":
    pytest.skip("the simulated GPU needs a newer torch", allow_module_level=True)
from tests.adapters.simulated_gpu import DEVICE, SimulatedGpu

FEW = 6  # waits for a job on 28 tensors and their optimizer state


@pytest.fixture
def gpu():
    with SimulatedGpu() as mode:
        yield mode


class Trainer:
    def __init__(self, device, seed=0, dtype=torch.float32):
        torch.manual_seed(seed)
        layers = [layer for _ in range(4) for layer in (nn.Conv2d(4, 12, 3), nn.BatchNorm2d(4))]
        self.model = nn.Sequential(*layers).to(dtype, memory_format=torch.channels_last)
        self.optimizer = torch.optim.Adam(self.model.parameters(), eps=1e-3)
        self.adapter, self.mailbox = adapt(self.model, self.optimizer), Mailbox()
        self.portable = TorchModel(self.model, self.optimizer)
        self.live = LiveModel(self.adapter, Layout(self.adapter.specs), mock.Mock(), self.mailbox)
        self.model.to(device)  # only now, as a model on the meta device may not join
        self.optimizer.param_groups[0]["params"] = list(self.model.parameters())
        self.step()

    def step(self):
        for parameter in self.model.parameters():
            parameter.grad = parameter.detach().clone()
        self.optimizer.step()

    def state(self):
        return {**self.adapter.tensors(), **self.adapter.optimizer_state().tensors}


def moment_pull(a, b):
    factoring = Factoring(Layout(a.specs))
    sides = (moments.encode(factoring, each.second_moments(factoring)) for each in (a, b))
    return moments.pull_between(factoring, *sides, 0.5)


def waits(gpu, job, *arguments):
    before = gpu.waits
    job(*arguments)
    return gpu.waits - before


def test_the_simulated_gpu_refuses_mixed_devices_and_counts_waits(gpu):
    tensor = torch.ones(3).to(DEVICE)
    assert (float(tensor.sum()), tensor.cpu().tolist(), gpu.waits) == (3, [1, 1, 1], 3)
    with pytest.raises(AssertionError, match="mixes"):
        tensor.add_(torch.ones(3))


@pytest.mark.parametrize(
    ("bucket", "dtype"), [(100, torch.float32), (300, torch.float32), (2**21, torch.float16)], ids=str
)
def test_every_job_gives_what_it_gives_on_the_cpu(gpu, monkeypatch, bucket, dtype):
    monkeypatch.setattr(torch_arrays, "BUCKET_VALUES", bucket)
    monkeypatch.setattr(torch_module, "BUCKET_VALUES", bucket)
    peer, found = Trainer("cpu", seed=1), []
    for trainer in (Trainer(DEVICE, dtype=dtype), Trainer("cpu", dtype=dtype)):
        adapter = trainer.adapter
        adapter.extrapolate(0.5)
        adapter.apply(low_rank_pulls(adapter, peer.adapter)[0])
        adapter.apply(pulls(adapter, peer.adapter)[1])
        adapter.apply_to_moments(moment_pull(adapter, peer.adapter))
        trainer.step()
        adapter.extrapolate(0.5)
        view = adapter.view()
        peak = view.joint_peak(view.tensors, [name for name in view.tensors if name.endswith("bias")])
        found.append({**trainer.state(), "peak": np.array(peak)})
        assert view.optimizer_bytes() == sum(array.nbytes for array in view.optimizer.values())
    assert_same(*found)


def test_an_exchange_waits_for_the_device_a_few_times_and_not_once_for_each_tensor(gpu):
    trainer = Trainer(DEVICE)
    adapter = trainer.adapter
    packing, pull, _ = pulls(adapter, Trainer("cpu", seed=1).adapter)
    assert waits(gpu, adapter.read_into, packing, packing.zeros()) == 2  # floats, and counters
    assert waits(gpu, adapter.apply, pull) == 1
    factoring = Factoring(Layout(adapter.specs))
    assert factoring.matrices and waits(gpu, adapter.project, factoring, factoring.first_bases) <= FEW
    assert waits(gpu, adapter.apply, low_rank_pulls(adapter, Trainer("cpu", seed=1).adapter)[0]) <= FEW
    assert waits(gpu, adapter.second_moments, factoring) == 1
    assert waits(gpu, adapter.update_average, 0.5) == waits(gpu, adapter.end_average, True) == 0
    assert waits(gpu, adapter.extrapolate, 0.5) == waits(gpu, adapter.extrapolate, 0.5) == 0
    assert waits(gpu, adapter.load, adapter.tensors()) <= FEW
    assert (
        waits(
            gpu,
            CommandHandler(trainer.portable, Unshared()).state,
            Message("read", {"what": "all", "id": 1}, {}),
        )
        <= FEW
    )
    assert waits(gpu, adapter.learning_rate) == waits(gpu, adapter.hold_statistics) == 0


@pytest.mark.parametrize("place", ["ram", "disk", "gpu"])
def test_a_snapshot_waits_a_few_times_and_restores_everything(gpu, tmp_path, place):
    trainer = Trainer(DEVICE)
    copiers = {"ram": copied, "disk": partial(spilled, folder=tmp_path), "gpu": trainer.adapter.gpu_copier()}
    expected, before = trainer.state(), gpu.waits
    snapshot = trainer.live.capture(Snapshot({}), copiers[place]).snapshot
    assert gpu.waits - before <= FEW
    trainer.step()
    trainer.live.load(snapshot, with_optimizer=True, diverged=True)
    assert_same(trainer.state(), expected)
    trainer.step()


@pytest.mark.parametrize("value", [math.nan, -math.inf, -1e31])
@pytest.mark.parametrize("name", ["4.weight", "5.running_var", "the optimizer's state"])
def test_the_guards_find_a_bad_value_on_the_device(gpu, monkeypatch, name, value):
    monkeypatch.setattr(torch_module, "BUCKET_VALUES", 200)
    trainer = Trainer(DEVICE)
    moment = trainer.optimizer.state[trainer.model[4].weight]["exp_avg"]
    trainer.model.state_dict().get(name, moment)[1].fill_(value)
    assert name in str(trainer.live.capture(Snapshot({}), copied))


def test_the_node_and_the_sidecars_client_wait_for_the_models_own_gpu(monkeypatch):
    trainer, stream = Trainer("cpu"), mock.Mock()
    monkeypatch.setattr(torch.cuda, "current_stream", stream)
    trainer.mailbox.submit(list)
    trainer.mailbox.step(1)
    assert not stream.called
    monkeypatch.setattr(nn.Parameter, "is_cuda", True, raising=False)
    trainer.mailbox.submit(list)
    trainer.mailbox.step(1)
    for kind in ("pull", "standing"):
        CommandHandler(trainer.portable, Unshared()).prepare(Message(kind, {}, {}))
    assert stream.mock_calls == 2 * [mock.call(trainer.model[0].weight.device), mock.call().synchronize()]
