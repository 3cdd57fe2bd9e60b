"""What is shared: a frozen base, private tensors, `state=`, and the short loop."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import gossipfl
from gossipfl.adapters.factory import adapt
from gossipfl.adapters.portable.sharing import Sharing
from gossipfl.weights.layout import Layout
from testbed.processes import wait_until
from tests.sidecar.assembled import client
from tests.sidecar.conftest import sidecar  # noqa: F401


def network(seed=0, base_seed=0, width=8):
    torch.manual_seed(base_seed)
    base = nn.Linear(width, width).requires_grad_(False)
    torch.manual_seed(seed)
    return nn.ModuleDict({"base": base, "body": nn.Linear(width, 4), "head": nn.Linear(4, 2)})


def step(model, optimizer, x):
    optimizer.zero_grad()
    (model["head"](model["body"](model["base"](x))) - 1).square().mean().backward()
    optimizer.step()


def train(model, epochs=2, optimizer=None, after_step=lambda: None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    loader = list(torch.ones(64, model["base"].in_features).split(8))
    with gossipfl.join(model, optimizer, samples=64, epochs=epochs, **options) as node:
        for x in node.batches(loader):
            step(model, optimizer, x)
            after_step()
    return model


def layout_of(model):
    adapter = adapt(model, None, Sharing("trainable"))
    return Layout(adapter.specs, base=adapter.base_hashes)


def test_a_frozen_base_and_a_private_head_stay_out_of_the_fleets_model(together, fleet):
    options = {"share": "trainable", "private": ["head.*"]}
    models = [network(seed) for seed in (1, 2)]
    a, b = together(*(lambda model=model, **node: train(model, **options, **node) for model in models))
    assert torch.equal(a["body"].weight, b["body"].weight)
    assert not torch.equal(a["head"].weight, b["head"].weight)
    folder = Path("n0", fleet)
    assert sorted(load_file(folder / "model.safetensors")) == ["body.bias", "body.weight"]
    assert np.array_equal(load_file(folder / "private.safetensors")["head.bias"], a["head"].bias.detach())
    assert not any("base" in name for file in folder.glob("checkpoints/*") for name in load_file(file))

    again = train(network(3), project="n0", no_mdns=True, **options)
    assert gossipfl.verify_model_sync(again, a)
    with pytest.raises(gossipfl.UsageError, match=r'another frozen base: other values in "base.bias"'):
        train(network(3, base_seed=1), project="n0", no_mdns=True, **options)


def test_equal_frozen_tensors_do_not_travel_even_when_they_are_shared(together, fleet):
    models = [network(seed, width=1024) for seed in (1, 2)]
    options = {"epochs": 0.5, "optimizer": None}
    a, b = together(*(lambda model=model, **node: train(model, **options, **node) for model in models))
    assert gossipfl.verify_model_sync(a, b)
    for node in ("n0", "n1"):
        assert json.loads(Path(node, fleet, "result.json").read_text())["bytes_sent"] < 4 * 1024**2 / 4


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, "quantised"])
def test_a_base_of_any_type_is_told_from_another(kind):
    def converted(model):
        if kind == "quantised":
            return torch.quantization.quantize_dynamic(model, {"base"})
        model["base"].to(kind)
        return model

    ours, same, other = (layout_of(converted(network(seed, base))) for seed, base in ((1, 0), (2, 0), (1, 1)))
    assert ours.digest() == same.digest() != other.digest()
    assert 'another frozen base: other values in "base.' in ours.differences(other, "orin-2")[0]


def test_training_a_part_of_the_base_is_refused_rather_than_lost():
    model = network()
    adapter = adapt(model, None, Sharing("trainable"))
    model.load_state_dict(copy.deepcopy(model.state_dict()))  # the same values again are no change
    adapter.view()
    model["base"].requires_grad_(True)
    with pytest.raises(gossipfl.UsageError, match=r'"base.(bias|weight)" was frozen at the start'):
        adapter.view()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"private": ["haed.*"]}, r'pattern "haed.\*" matches no tensor'),
        ({"private": "*"}, "nothing to share"),
        ({"share": "lora"}, 'share must be "all" or "trainable"'),
        ({"state": {"ema": 3}}, r'state\["ema"\] needs state_dict'),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(gossipfl.UsageError, match=message):
        gossipfl.join(network(), samples=1, **arguments)


def test_several_models_and_a_lazy_layer_get_a_hint():
    with pytest.raises(gossipfl.UsageError, match="ModuleList"):
        gossipfl.join([network(), network()], samples=1)
    lazy = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(gossipfl.UsageError, match=r'"0.weight" belongs to a lazy layer'):
        gossipfl.join(lazy, torch.optim.SGD(lazy.parameters(), 0.1), samples=1)


def test_an_ema_follows_the_model_that_replaces_ours_and_a_teacher_does_not():
    model, teacher, fleets = network(1), network(2), network(3)
    ema, taught = torch.optim.swa_utils.AveragedModel(model), teacher["head"].weight.clone()
    adapter = adapt(model, None, Sharing("trainable", state={"ema": ema, "teacher": teacher}))
    adapter.load({name: tensor.numpy() for name, tensor in fleets.state_dict().items()})
    assert gossipfl.verify_model_sync(ema.module, fleets)
    assert torch.equal(teacher["head"].weight, taught)
    assert len(adapter.local_state().tensors) == (1 + 4) + 6  # the average's count and no frozen base


def test_state_is_resumed_with_the_schedulers_rate(fleet):
    def run(seed, steps):
        model = network(seed)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)
        ema = torch.optim.swa_utils.AveragedModel(model)
        state = {"ema": ema, "scheduler": scheduler}
        with gossipfl.join(model, optimizer, samples=64, state=state, no_mdns=True) as node:
            for _ in range(steps):
                step(model, optimizer, torch.ones(8, 8))
                scheduler.step()
                ema.update_parameters(model)
                node.step(8)
        return ema, optimizer.param_groups[0]["lr"]

    (first, rate), (resumed, resumed_rate) = run(1, 3), run(2, 0)
    assert gossipfl.verify_model_sync(first, resumed)
    assert rate == resumed_rate == 0.05
    assert run(3, 2)[1] == 0.025


def test_the_short_loop_spends_the_budget_at_a_rate_that_rises_and_falls(fleet):
    model, rates = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train(model, 20, optimizer, lambda: rates.append(optimizer.param_groups[0]["lr"]), no_mdns=True)
    assert len(rates) == 20 * 8
    assert rates[0] < 0.001 < 0.009 < max(rates) <= 0.01 and rates[-1] < 1e-5
    assert optimizer.param_groups[0]["lr"] == 0.01


def test_any_metric_reaches_the_table_as_text_and_tensorboard(fleet):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with gossipfl.join({"w": np.zeros(3)}, samples=1, no_mdns=True, tensorboard=True) as node:
        node.record(loss=2)
        node.step(1)
        node.record(**{"perplexity": 31.5, "=1+1": 1e-7, "seconds": 9, "a,b": 4})
        with pytest.raises(gossipfl.UsageError, match="24 names at most"):
            node.record(**{f"m{index}": 0 for index in range(24)})
    header, first, second, *_ = Path("runs", fleet, "metrics.csv").read_text().splitlines()
    assert header.endswith('mAP50-95,perplexity,metric =1+1,metric seconds,"a,b"')
    assert second.endswith(",31.5,1e-07,9.0,4.0") and first.count(",") == second.count(",")
    assert "perplexity" in Path("runs", fleet, "curves.svg").read_text()
    logged = events.EventAccumulator(f"runs/{fleet}/tensorboard").Reload()
    assert [each.value for each in logged.Scalars("perplexity")] == [31.5]


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))


def test_the_buffers_of_a_layer_without_weights_are_shared_and_quantised_weights_are_not():
    model = network()
    model.update({"normaliser": Normaliser(), "packed": Normaliser()})
    model["packed"].register_buffer("weight", torch.zeros(8, 8, dtype=torch.int32))
    model["base"].register_buffer("scale", torch.ones(8))
    names = {spec.name for spec in adapt(model, None, Sharing("trainable")).specs}
    assert {name for name in names if not name.startswith(("body", "head"))} == {"normaliser.mean"}


@pytest.mark.parametrize(
    "change",
    [
        lambda base: base.weight.data.mul_(0.9),
        lambda base: base.codebook[-1].add_(1),
        lambda base: setattr(base, "codebook", base.codebook + torch.arange(8).eq(7)),
    ],
    ids=["through data", "a buffer in place", "a buffer replaced"],
)
def test_a_change_to_the_base_is_refused_at_the_next_snapshot(change):
    model = network()
    model["base"].register_buffer("codebook", torch.zeros(8))
    adapter = adapt(model, None, Sharing("trainable"))
    change(model["base"])
    with pytest.raises(gossipfl.UsageError, match=r'"base.(weight|codebook)" was frozen at the start'):
        adapter.view()


def test_the_base_is_hashed_again_only_for_a_version_which_finds_a_single_changed_value():
    model = network()
    adapter = adapt(model, None, Sharing("trainable"))
    model["base"].weight.data[-1, -1] += 1
    adapter.view()
    with pytest.raises(gossipfl.UsageError, match=r'"base.weight" was frozen at the start'):
        adapter.after_version(Path("adapter"))


def test_share_private_and_state_work_through_a_sidecar(sidecar):  # noqa: F811
    def run(seed):
        model = network(seed)
        optimizer, ema = torch.optim.SGD(model.parameters(), 0.1), torch.optim.swa_utils.AveragedModel(model)
        options = {
            "share": "trainable",
            "private": "head",
            "state": {"ema": ema},
            "socket": "a/gossipfl.sock",
        }
        with client.join(model, optimizer, samples=16, epochs=2, **options) as node:
            for x in node.batches([torch.ones(8, 8)] * 2):
                step(model, optimizer, x)
                ema.update_parameters(model)
        return model, ema

    side = sidecar("a", "--stay", no_mdns=1)
    (model, ema), (resumed, resumed_ema) = run(1), run(2)
    assert sorted(load_file(side.state / "model.safetensors")) == ["body.bias", "body.weight"]
    assert np.array_equal(load_file(side.state / "private.safetensors")["head.bias"], model["head"].bias.data)
    assert gossipfl.verify_model_sync(model, resumed) and gossipfl.verify_model_sync(ema, resumed_ema)
    assert resumed_ema.n_averaged == 4


def test_a_loop_that_ends_while_a_peer_with_other_data_trains_on_is_warned(together, capfd):
    heard = []

    def warned():
        heard.append(capfd.readouterr().err)
        return "ended early" in "".join(heard)

    def run(until, **options):
        with gossipfl.join({"w": np.zeros(4)}, samples=100, **options) as node:
            wait_until(lambda: node.step(1) or until(), "the warning", 30)

    together(lambda **node: run(lambda: True, **node), lambda **node: run(warned, **node))
