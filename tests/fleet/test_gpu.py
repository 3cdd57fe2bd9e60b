"""Snapshots, pulls, mixed precision and flat memory, in real nodes. Each test runs on the CPU too."""

import copy
import gc
import json
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import gossipfl
from gossipfl.learning.tuning import Tuning
from gossipfl.node.model import ancestry, rollback, state
from testbed.probes import counting, tuned
from testbed.processes import wait_until
from tests.adapters.models import each_device
from tests.fleet.test_join import accuracy, corners, network


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(state, "MIN_CAPTURE_SECONDS", 0.05)
    monkeypatch.setattr(state, "CAPTURE_SHARE", 1)
    monkeypatch.setattr(rollback, "SPACING_SECONDS", 0)
    with tuned(Tuning(time_share=0.3)), counting(rollback.SnapshotRing, "captured") as captures:
        yield captures


def shelf(device):
    return "gpu" if device == "cuda" else "ram"


@pytest.fixture
def mixes():
    with counting(ancestry.Ancestry, "mixed") as calls:
        yield calls


def least(counts):
    """Of the two nodes."""
    return min([*counts.values(), 0, 0][:2])


def tensor_bytes(device):
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    return sum(each.numel() * each.element_size() for each in tensors)


@each_device
def test_a_diverged_model_and_its_optimizer_return_to_a_snapshot_on_their_device(
    fleet, device, frequent_snapshots
):
    model = network().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters())
    with gossipfl.join(model, optimizer, samples=8, snapshots_on=shelf(device), no_mdns=True) as node:
        model(torch.randn(8, 1, 4, 4, device=device)).sum().backward()
        optimizer.step()
        good, moment = copy.deepcopy(model.state_dict()), optimizer.state[model[4].weight]["exp_avg"].clone()
        earlier = sum(frequent_snapshots.values())
        wait_until(lambda: node.step(1) or sum(frequent_snapshots.values()) > earlier + 1, "a snapshot")
        model[4].weight.grad.fill_(float("nan"))
        optimizer.step()
        wait_until(lambda: node.step(1) or bool(model[4].weight.isfinite().all()), "the rollback")
        assert all(torch.equal(tensor, good[name]) for name, tensor in model.state_dict().items())
        assert torch.equal(optimizer.state[model[4].weight]["exp_avg"], moment)


@each_device
def test_pulls_land_in_place_and_memory_stays_flat_over_many_of_them(
    together, device, mixes, frequent_snapshots
):
    measured, ends = [], {}

    def hold(value, device, **options):
        model = nn.Linear(128, 128, bias=False).to(device)
        address = model.weight.data_ptr()
        with gossipfl.join(model, samples=1, snapshots_on=shelf(device), **options) as node:
            model.weight.data.fill_(value)
            for count in (30, 90):
                while least(mixes) < count and len(measured) < 2:
                    node.step(1)
                    time.sleep(0.002)
                if value:
                    wait_until(lambda: node.step(1) or least(frequent_snapshots) >= 3, "a full ring")
                    measured.append(tensor_bytes(device))
            ends[value] = model.weight.detach().mean().item()
            wait_until(lambda: node.step(0) or len(measured) == 2, "the other node")
        assert model.weight.data_ptr() == address and model.weight.device.type == device

    together(partial(hold, 4.0, device), partial(hold, 0.0, "cpu"))
    assert ends[4.0] == pytest.approx(ends[0.0], abs=0.05) and 0.5 < ends[4.0] < 3.5
    assert measured[1] - measured[0] < 4 * 4 * 128 * 128  # a leak would be sixty copies of the model


@each_device
@pytest.mark.filterwarnings("ignore:.*GradScaler")
def test_a_node_in_mixed_precision_learns_a_plain_nodes_classes_and_never_rolls_back(together, fleet, device):
    def train(model, labels, *, mixed, **options):
        on = model[0].weight.device.type
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)
        # So high a scale overflows float16, and the first steps are skipped.
        scaler = torch.cuda.amp.GradScaler(2.0**30, enabled=on == "cuda")
        precision = partial(
            torch.autocast, on, torch.float16 if on == "cuda" else torch.bfloat16, enabled=mixed
        )
        with precision():  # cuDNN loads at first use, and the other node could spend the budget meanwhile
            output = model(corners(labels, 32)[0].to(on))
        output.float().sum().backward()
        with gossipfl.join(model, optimizer, samples=1600, epochs=3, **options) as node:
            while not node.done:
                optimizer.param_groups[0]["lr"] = 0.02 * (1 - node.progress)
                x, y = corners(labels, 32)
                optimizer.zero_grad()
                with precision():
                    output = model(x.to(on))
                assert (output.dtype != torch.float32) == mixed
                scaler.scale(nn.functional.cross_entropy(output.float(), y.to(on))).backward()
                scaler.step(optimizer)
                scaler.update()
                node.step(len(x))
                time.sleep(0.01)
        return model.cpu()

    mixed, plain = together(
        partial(train, network().to(device), [0, 1], mixed=True),
        partial(train, network(), [2, 3], mixed=False),
    )
    assert accuracy(mixed) > 0.9 and torch.equal(mixed[4].weight, plain[4].weight)
    assert json.loads(Path(f"n0/{fleet}/result.json").read_text())["rollbacks"] == 0
