"""gossipfl.join with torch models: nodes are threads of this process, on real sockets."""

import copy
import json
import logging
import os
import re
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import gossipfl
from gossipfl.node.model import resume
from gossipfl.weights.snapshot import LiveView
from testbed.processes import wait_until

ALONE = {"no_mdns": True}


def network():
    return nn.Sequential(nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4))


def corners(labels, count):
    """Images whose bright corner gives the class."""
    y = torch.tensor(labels)[torch.randint(len(labels), (count,))]
    x = 0.3 * torch.randn(count, 1, 4, 4)
    x[torch.arange(count), 0, 3 * (y // 2), 3 * (y % 2)] += 2
    return x, y


def train(model, labels, *, epochs=6, **options):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.02, momentum=0.5)
    like = next(model.parameters())
    with gossipfl.join(model, optimizer, samples=1600, epochs=epochs, **options) as node:
        while not node.done:
            optimizer.param_groups[0]["lr"] = 0.02 * (1 - node.progress)
            x, y = corners(labels, 32)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(like)).float(), y.to(like.device)).backward()
            optimizer.step()
            node.step(len(x))
            time.sleep(0.01)
    return model


def accuracy(model):
    x, y = corners([0, 1, 2, 3], 400)
    return float((model.eval()(x).argmax(1) == y).float().mean())


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(lambda model: model, id="plain"),
        pytest.param(
            lambda model: nn.DataParallel(model.to(memory_format=torch.channels_last)), id="wrapped"
        ),
        pytest.param(lambda model: model.double(), id="float64"),
        pytest.param(
            lambda model: model.cuda(),
            id="cuda",
            marks=pytest.mark.cuda,
        ),
    ],
)
def test_two_nodes_that_see_half_the_classes_each_end_with_one_model_that_knows_all(together, fleet, variant):
    a, b = together(partial(train, network(), [0, 1]), partial(train, variant(network()), [2, 3]))
    assert accuracy(a) > 0.9
    for ours, theirs in zip(a.state_dict().values(), b.state_dict().values()):
        assert torch.equal(ours, theirs.to(ours))
    plain = network()
    plain.load_state_dict(load_file(f"n1/{fleet}/model.safetensors"))
    assert torch.equal(plain[4].weight, a[4].weight) and bool((plain[1].running_var > 0).all())


def test_supplied_weights_outrank_a_random_start_and_a_frozen_part_stays_bit_identical(together):
    supplied, random = network(), network()
    for model in (supplied, random):
        model[0].requires_grad_(False)
    backbone = supplied[0].weight.clone()
    together(
        partial(train, supplied, [0, 1], epochs=2, pretrained=True), partial(train, random, [2, 3], epochs=2)
    )
    assert torch.equal(supplied[0].weight, backbone) and torch.equal(random[0].weight, backbone)


def test_a_trainer_that_is_away_from_step_stays_a_member(together):
    back = threading.Event()

    def absent(**options):
        with gossipfl.join({"w": np.zeros(5)}, samples=1, **options) as node:
            node.step(1)
            back.wait(60)

    def present(**options):
        with gossipfl.join({"w": np.zeros(5)}, samples=1, **options) as node:
            began, seen = time.monotonic(), set()
            while time.monotonic() - began < 10:  # longer than a silent node takes to be declared dead
                node.step(1)
                seen.add(tuple(node.peers))
                time.sleep(0.01)
            back.set()
        return seen

    assert together(absent, present)[1] == {("n0",)}


def test_an_exception_saves_at_once_and_the_next_start_resumes_with_the_optimizers_state(fleet):
    def begin():
        model = network()
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = begin()
    with pytest.raises(ZeroDivisionError), gossipfl.join(
        model, optimizer, samples=64, epochs=1, **ALONE
    ) as node:
        x, y = corners([0, 1], 32)
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        node.step(32)
        raise ZeroDivisionError
    assert not Path(f"runs/{fleet}/model.safetensors").exists()
    weights, state = copy.deepcopy(model.state_dict()), copy.deepcopy(optimizer.state_dict()["state"])

    model, optimizer = begin()
    with gossipfl.join(model, optimizer, samples=64, epochs=1, **ALONE) as node:
        assert (node.progress, node.done) == (0.5, False)
        assert all(torch.equal(value, model.state_dict()[name]) for name, value in weights.items())
        assert torch.equal(optimizer.state_dict()["state"][0]["exp_avg"], state[0]["exp_avg"])
        node.step(32)
        assert (node.progress, node.done) == (1, True)


def test_a_model_that_diverges_in_its_last_step_is_not_the_result(fleet):
    model = {"w": np.ones(3)}
    with gossipfl.join(model, samples=1, **ALONE) as node:
        model["w"][0] = np.nan
        node.step(1)
    assert model["w"].tolist() == [1, 1, 1]


def test_a_stored_run_of_another_model_is_refused_and_left_as_it_is(fleet):
    with gossipfl.join({"w": np.ones(3)}, samples=1, **ALONE) as node:
        node.step(1)
    stored = Path(f"runs/{fleet}/model.safetensors").read_bytes()
    with pytest.raises(gossipfl.UsageError, match=r'"w" is \[4\] here and \[3\] there.*--fresh'):
        gossipfl.join({"w": np.ones(4)}, samples=1, **ALONE).__enter__()
    assert Path(f"runs/{fleet}/model.safetensors").read_bytes() == stored


def test_join_leaves_no_thread_and_no_change_to_the_programs_signals_or_logging(fleet):
    def surroundings():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, logging.root.level, list(logging.root.handlers)

    before, threads = surroundings(), set(threading.enumerate())
    with gossipfl.join({"w": np.ones(3)}, samples=1) as node:
        node.step(1)
        assert surroundings() == before
    wait_until(lambda: set(threading.enumerate()) <= threads, threading.enumerate, 10)
    assert surroundings() == before


def test_a_crash_dump_holds_the_error_and_the_stacks_but_not_the_key(fleet):
    with pytest.raises(KeyError), gossipfl.join({"w": np.ones(3)}, samples=1, crash_dumps="dumps", **ALONE):
        raise KeyError("batch")
    (dump,) = Path("dumps").iterdir()
    fields = json.loads(dump.read_text())
    assert "KeyError" in fields["error"][-1] and "gossipfl-node" in fields["threads"]
    assert os.environ["GOSSIPFL_KEY"] not in dump.read_text()


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ([np.ones(3)], {}, "torch.nn.Module or a dict"),
        ({"w": torch.ones(3)}, {}, "pass the module itself"),
        ({"w": np.ones(3, int)}, {}, "nothing to average"),
        ({"w": np.full(3, np.nan)}, {}, '"w" has reached nan'),
        ({"w": np.ones(3)}, {"samples": -1}, "samples must be a whole number"),
        ({"w": np.ones(3)}, {"epochs": 0}, "epochs must be a number above 0"),
        ({"w": np.ones(3)}, {"classes": "cat"}, "classes must be a list"),
        ({"w": np.ones(3)}, {"bits": 5}, "bits must be one of 4, 8, 16, 32"),
        ({"w": np.ones(3)}, {"key": "correct horse"}, "generated, not chosen"),
        ({"w": np.ones(3)}, {"interface": "nowhere0"}, 'no network interface "nowhere0"'),
    ],
)
def test_bad_arguments_are_refused_by_name(fleet, model, arguments, message):
    with pytest.raises(gossipfl.UsageError, match=re.escape(message)), gossipfl.join(
        model, **{"samples": 1, **arguments}
    ):
        pass


def test_an_unknown_keyword_is_refused_with_the_nearest_one():
    with pytest.raises(TypeError, match=r'"waitfor".*"wait_for"'):
        gossipfl.join({"w": np.ones(3)}, samples=1, waitfor=2)


def test_a_model_past_the_size_limit_is_refused_at_the_start(fleet):
    huge = np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), (resume.MAX_VALUES + 1,), (0,))
    with pytest.raises(gossipfl.UsageError, match="the limit is 536,870,912"), gossipfl.join(
        {"w": huge}, samples=1
    ):
        pass


def test_misuse_of_the_node_is_explained(fleet):
    node = gossipfl.join({"w": np.ones(3)}, samples=1, **ALONE)
    with pytest.raises(gossipfl.GossipError, match="inside `with"):
        node.step(1)
    with node:
        with pytest.raises(gossipfl.UsageError, match="pass epochs"):
            node.done  # noqa: B018
        with pytest.raises(gossipfl.UsageError, match="number of samples"):
            node.step(0.25)


def test_batch_norm_is_held_late_where_inputs_differ_and_is_back_in_training_afterwards(together):
    held = set()

    def train_on_inputs_near(centre, **options):
        model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with gossipfl.join(model, optimizer, samples=10_000, epochs=1, **options) as node:
            node.step(7000)
            deadline = time.monotonic() + 60
            while len(held) < 2 and time.monotonic() < deadline:
                optimizer.param_groups[0]["lr"] *= 0.99
                model(centre + torch.randn(64, 3))
                node.step(0)
                held.update([] if model[0].training else [centre])
                time.sleep(0.005)
        return model[0].training

    assert together(partial(train_on_inputs_near, -5), partial(train_on_inputs_near, 5)) == [True, True]
    assert held == {-5, 5}


def test_an_exit_in_the_middle_of_a_snapshot_leaves_a_whole_one(fleet, monkeypatch):
    model, copy_over, calls = {"a": np.zeros(3), "b": np.zeros(3)}, LiveView.copy_over, []

    def exit_half_way(view, old, shelf):
        calls.append(old)
        if len(calls) == 2:
            old.tensors["a"][...] = view.tensors["a"]
            raise SystemExit
        return copy_over(view, old, shelf)

    def step():
        for array in model.values():
            array += 1
        node.step(1)

    monkeypatch.setattr(LiveView, "copy_over", exit_half_way)
    with pytest.raises(SystemExit), gossipfl.join(model, samples=1, **ALONE) as node:
        wait_until(step, "a second snapshot")
    resumed = {"a": np.zeros(3), "b": np.zeros(3)}
    with gossipfl.join(resumed, samples=1, **ALONE):
        assert resumed["a"][0] == resumed["b"][0] == model["a"][0]


def test_a_float16_node_and_a_float32_one_mix_and_each_keeps_its_type(together):
    def drift_to(target, dtype, **options):
        model = nn.Linear(20, 20, bias=False).to(dtype)
        with gossipfl.join(model, samples=1, **options) as node:
            model.weight.data.fill_(target)
            wait_until(lambda: node.step(1) or model.weight[0, 0] != target or not node.peers, "a pull")
        return model.weight.detach()

    half, full = together(partial(drift_to, 1, torch.float16), partial(drift_to, 2, torch.float32))
    assert (half.dtype, full.dtype) == (torch.float16, torch.float32)
    assert torch.equal(half, full.half()) and float(full.mean()) == pytest.approx(1.5, abs=0.01)


def test_the_half_made_state_of_an_optimizer_that_fails_in_its_first_step_is_not_saved(fleet, monkeypatch):
    def run(steps):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        with gossipfl.join(model, optimizer, samples=1, **ALONE) as node:
            model(torch.ones(2)).sum().backward()
            for _ in range(steps):
                optimizer.step()
            node.step(1)
            raise SystemExit

    def no_memory(*_, **__):
        raise MemoryError

    with pytest.raises(SystemExit):
        run(0)  # leaves a trained model with an untrained optimizer, as taking a peer's does
    with monkeypatch.context() as short, pytest.raises(MemoryError):
        short.setattr(torch, "zeros_like", no_memory)
        run(1)
    with pytest.raises(SystemExit):
        run(1)
