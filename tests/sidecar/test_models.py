"""A model behind the client must behave as it does in the node's own process."""

import contextlib
import inspect
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from gossipfl.adapters.factory import adapt
from gossipfl.node.mailbox import TrainerAwayError
from gossipfl.observe.logs import make_log
from gossipfl.sidecar.listener import Listener
from gossipfl.sidecar.remote import RemoteModel
from gossipfl.weights import moments
from gossipfl.weights.layout import Layout
from gossipfl.weights.low_rank import Factoring
from gossipfl.weights.pull import Pull
from gossipfl.weights.snapshot import OutlinedState
from testbed.processes import wait_until
from tests.adapters.helpers import assert_mixing_averages, assert_same, low_rank_pulls, pulls
from tests.adapters.models import convnet, each_device, holding
from tests.sidecar.assembled import client


@pytest.fixture
def behind_client():
    """Returns the model's adapter and node. With `stepping`, the node handles commands only in `step`."""
    with contextlib.ExitStack() as cleanup:

        def attach(model, optimizer=None, stepping=False):
            listener = cleanup.enter_context(
                contextlib.closing(Listener(Path("node.sock"), make_log("error", "text")))
            )
            node = client.join(model, optimizer, samples=1, socket="node.sock")
            entering = threading.Thread(target=node.__enter__)
            entering.start()
            connection = listener.next_trainer()

            def let_in():
                connection.send("ready")
                entering.join()

            cleanup.callback(connection.send, "end")
            let_in() if stepping else cleanup.callback(let_in)
            return RemoteModel(connection), node

        yield attach


def awkward(seed):
    torch.manual_seed(seed)
    model = holding(
        mask=torch.tensor([0, -np.inf]),
        flags=torch.tensor([True, False]),
        empty=torch.zeros(0, 3),
        repeated=torch.rand(1, 3).expand(4, 3),
        precise=torch.rand(3, dtype=torch.float64),
        waves=nn.Parameter(torch.randn(3, dtype=torch.complex64)),
        scalar=nn.Parameter(torch.rand(())),
        sparse=torch.eye(2).to_sparse(),
    )
    model.tied = model.weight
    return model


def arrays(seed):
    tied = np.random.default_rng(seed).normal(size=(3, 300)).astype(">f4").T
    return {"w": tied, "z": tied, "scalar": np.array(seed / 3), "count": np.array([seed])}


@each_device
@pytest.mark.parametrize(
    ("dress", "tolerance"),
    [
        (lambda model: model.to(memory_format=torch.channels_last), 1e-6),
        (lambda model: model.half(), 2e-3),
        (lambda model: model.bfloat16(), 2e-2),
        (nn.DataParallel, 1e-6),
    ],
)
def test_a_torch_model_mixes_with_a_plain_one_in_another_process(behind_client, dress, tolerance, device):
    remote, _ = behind_client(dress(convnet(1).to(device)))
    assert_mixing_averages(remote, adapt(convnet(2), None), tolerance)


@pytest.mark.parametrize("make", [awkward, arrays])
def test_awkward_tensors_get_the_same_roles_and_values_as_in_the_nodes_process(behind_client, make):
    (remote, _), twin, other = behind_client(make(1)), adapt(make(1), None), adapt(make(2), None)
    assert (remote.specs, remote.notes) == (twin.specs, twin.notes)
    for each in (remote, twin):
        each.apply(low_rank_pulls(each, other)[0])
        each.apply(pulls(each, other)[1])
    assert_same(remote.tensors(), twin.tensors(), 1e-6)
    remote.load(other.tensors())
    assert_same(remote.tensors(), other.tensors())


def train(model, optimizer):
    torch.manual_seed(0)
    optimizer.zero_grad()
    model(torch.randn(5, 4, 4, 4).to(next(model.parameters()).device)).square().sum().backward()
    optimizer.step()


@each_device
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
def test_optimizer_state_moves_to_and_from_an_ordinary_node(behind_client, kind, device, capsys):
    models = [convnet(1).to(device) for _ in range(2)]
    ours, theirs = (kind(model.parameters(), lr=0.01) for model in models)
    (remote, _), local = behind_client(models[0], ours), adapt(models[1], theirs)
    untrained = local.optimizer_state()
    train(models[1], theirs)
    trained = local.optimizer_state()

    def assert_holds(state):
        view = remote.view()
        assert view.outline == state.outline
        assert_same(view.optimizer, state.tensors)

    remote.load_optimizer(trained)
    assert_holds(trained)
    train(models[0], ours)
    for unusable in (
        OutlinedState(),
        OutlinedState(trained.outline.replace("[8]", "[9]"), trained.tensors),
    ):
        remote.load_optimizer(trained)
        remote.load_optimizer(unusable)
        assert_holds(untrained)
    assert capsys.readouterr().err.count("optimizer state is not used") == 1


def test_a_state_that_is_nested_too_deep_is_not_used(behind_client, capsys):
    model = convnet(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    remote, _ = behind_client(model, optimizer)
    untrained = remote.view().outline
    deep = {"dict": [[0, {"dict": [["history", json.loads("[" * 40 + "]" * 40)]]}]]}
    remote.load_optimizer(OutlinedState(json.dumps([{**json.loads(untrained)[0], "state": deep}])))
    assert remote.view().outline == untrained and "nested over 32 deep" in capsys.readouterr().err


@each_device
def test_a_fused_optimizer_resumes_on_a_channels_last_model(behind_client, device):
    if "fused" not in inspect.signature(torch.optim.Adagrad).parameters:  # came with the fused CPU kernels
        pytest.skip("this torch has no fused optimizers")
    models = [convnet(seed).to(device, memory_format=torch.channels_last) for seed in (1, 2)]
    ours, theirs = (torch.optim.AdamW(model.parameters(), lr=0.01, fused=True) for model in models)
    (remote, _), local = behind_client(models[0], ours), adapt(models[1], theirs)
    train(models[1], theirs)
    remote.load(local.tensors())
    remote.load_optimizer(local.optimizer_state())
    remote.view()
    train(models[0], ours)
    train(models[1], theirs)
    assert_same(remote.tensors(), local.tensors(), 1e-6)


@pytest.mark.parametrize("setting", ["fused", "capturable"])
def test_a_loaded_step_count_moves_to_its_parameters_device(behind_client, setting):
    class Counting(torch.optim.SGD):
        def load_state_dict(self, saved):
            """Leaves the count on the CPU, as torch 2.0 does."""
            self.state[parameter] = saved["state"][0]

    parameter = nn.Parameter(torch.zeros(1, device="meta"))  # a device other than the CPU that all have
    optimizer = Counting([{"params": [parameter], setting: True}], lr=0.01)
    remote, _ = behind_client(nn.Linear(1, 1), optimizer)
    state = {"dict": [[0, {"dict": [["step", {"tensor": "0"}]]}]]}
    outline = json.dumps([{**json.loads(remote.view().outline)[0], "state": state}])
    remote.load_optimizer(OutlinedState(outline, {"0": np.ones((), np.float32)}))
    wait_until(
        lambda: parameter in optimizer.state and optimizer.state[parameter]["step"].is_meta, "the move"
    )


def test_products_moments_the_trend_and_the_average_work_in_the_trainers_process(behind_client):
    def trained(seed):
        torch.manual_seed(seed)
        model = nn.Linear(40, 30)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(8, 40)).square().sum().backward()
        optimizer.step()
        return model, optimizer

    models = [trained(1), trained(1)]
    (remote, _), twin, other = behind_client(*models[0]), adapt(*models[1]), adapt(*trained(2))
    factoring, before = Factoring(Layout(remote.specs)), twin.tensors()["weight"]
    for each, (model, _) in zip((remote, twin), models):
        each.extrapolate(0.5)
        each.apply(low_rank_pulls(each, other)[0])
        sides = (moments.encode(factoring, side.second_moments(factoring)) for side in (each, other))
        each.apply_to_moments(moments.pull_between(factoring, *sides, 0.5))
        each.tensors()
        model.weight.data += 1
        each.extrapolate(0.5)
        each.update_average(1)
        each.tensors()
        model.weight.data += 4
        each.update_average(0.25)
        each.end_average(True)
    assert remote.has_moments and (twin.tensors()["weight"] - before).mean() == pytest.approx(2.5, abs=0.01)
    assert_same(remote.tensors(), twin.tensors(), 1e-6)
    assert_same(remote.view().optimizer, twin.view().optimizer, 1e-6)


def test_batch_norm_is_held_and_released(behind_client):
    model = convnet(1)
    remote, _ = behind_client(model)
    assert remote.batch_norms
    remote.hold_statistics()
    assert remote.tensors() and not model[1].training and model[0].training
    remote.release_statistics()
    assert remote.tensors() and model[1].training


def test_the_model_changes_only_inside_step_and_a_trainer_that_is_away_is_not_waited_for(behind_client):
    model = {"w": np.zeros(3, np.float32)}
    remote, node = behind_client(model, stepping=True)
    remote.apply(Pull(0.5, {"w": np.full(3, 2, np.float32)}))
    remote.set_read_timeout(0.2)
    with pytest.raises(TrainerAwayError):
        remote.view()
    assert not model["w"].any()
    wait_until(lambda: node.step(1) or model["w"].tolist() == [2] * 3, "the pull")

    model["w"] = np.zeros(4)
    remote.apply(Pull(0.5, {"w": np.zeros(3, np.float32)}))
    with pytest.raises(client.UsageError, match=r'"w" had the shape \[3\]'):
        wait_until(lambda: node.step(1), "the error")


@pytest.mark.parametrize(
    ("model", "arguments", "text"),
    [
        ([1.0], {}, "not list"),
        ({"w": torch.zeros(1)}, {}, "pass the module itself"),
        ({"w": np.zeros(1)}, {"optimizer": "sgd"}, "only with a torch.nn.Module"),
        (nn.Linear(1, 1), {"optimizer": "sgd"}, "must be a torch optimizer"),
        (nn.Linear(1, 1, device="meta"), {}, "holds no values"),
        (nn.Linear(1, 1), {"classes": {"a", "b"}}, "names in order"),
        (nn.Linear(1, 1), {"sidecar_timeout": "soon"}, "number of seconds"),
    ],
)
def test_join_refuses_what_it_cannot_train(model, arguments, text):
    with pytest.raises(client.UsageError, match=text):
        client.join(model, samples=1, **arguments)
