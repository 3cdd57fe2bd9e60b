import inspect
import json
from functools import partial

import pytest
import torch
from torch import nn, optim

from gossipfl.adapters.factory import adapt
from gossipfl.errors import UsageError
from gossipfl.weights import tensor_bytes
from gossipfl.weights.snapshot import OutlinedState
from tests.adapters.helpers import assert_same
from tests.adapters.models import convnet, each_device, holding

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.01, momentum=0.9),
    "AdamW": partial(optim.AdamW, lr=0.01, amsgrad=True),
    "Adagrad": partial(optim.Adagrad, lr=0.01, lr_decay=0.1),
    "RMSprop": partial(optim.RMSprop, lr=0.001, momentum=0.5, centered=True),
    "LBFGS": partial(optim.LBFGS, lr=0.05, max_iter=2),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=list(OPTIMIZERS))


def fitting(model):
    x = torch.randn(6, 4, 4, 4, generator=torch.Generator().manual_seed(0)).to(model[0].weight)
    return (model(x) - 1).square().mean()


def distance(model):
    return sum((parameter - 1).abs().square().sum() for parameter in model.parameters())


class Run:
    def __init__(self, model, make, loss=fitting):
        self.model, self.optimizer, self.loss = model, make(model.parameters()), loss
        self.adapter = adapt(model, self.optimizer)

    def train(self):
        def closure():
            self.optimizer.zero_grad()
            loss = self.loss(self.model)
            loss.backward()
            return loss

        for _ in range(3):
            self.optimizer.step(closure)
        return self.adapter.tensors()

    def save(self):
        state = self.adapter.optimizer_state()
        stored = tensor_bytes.load(tensor_bytes.dump(state.tensors))
        return self.adapter.tensors(), OutlinedState(state.outline, stored)

    def restore(self, saved):
        self.adapter.load(saved[0])
        self.adapter.load_optimizer(saved[1])


def assert_resumes(first, second):
    first.train()
    saved, expected = first.save(), first.train()
    for _ in range(2):  # a node may roll back to one snapshot many times
        second.restore(saved)
        assert_same(second.train(), expected, 1e-6)


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@each_device
@each_optimizer
def test_training_after_a_restore_equals_uninterrupted_training(make, device):
    assert_resumes(*(Run(convnet(seed).to(device), make) for seed in (1, 2)))


@each_optimizer
def test_the_untrained_state_clears_what_training_has_built_up(make):
    run = Run(convnet(1), make)
    untrained, expected = run.save(), run.train()
    run.restore(untrained)
    assert_same(run.train(), expected)


@each_device
def test_a_fused_optimizer_resumes_on_a_channels_last_model(device):
    if "fused" not in inspect.signature(optim.Adagrad).parameters:  # came with the fused CPU kernels
        pytest.skip("this torch has no fused optimizers")
    models = (convnet(seed).to(device, memory_format=torch.channels_last) for seed in (1, 2))
    assert_resumes(*(Run(model, partial(optim.AdamW, lr=0.01, fused=True)) for model in models))


@each_device
@pytest.mark.parametrize("kernel", [1, 3])
def test_restored_state_has_the_strides_of_its_parameter(kernel, device):
    models = (nn.Conv2d(4, 8, kernel).to(device, memory_format=torch.channels_last) for _ in range(2))
    first, second = (Run(model, optim.AdamW, distance) for model in models)
    first.train()
    second.restore(first.save())
    state = second.optimizer.state[second.model.weight]
    assert state["exp_avg"].stride() == state["exp_avg_sq"].stride() == (4 * kernel**2, 1, 4 * kernel, 4)
    assert second.model.weight.stride() == state["exp_avg"].stride()


@each_device
def test_a_rollback_keeps_the_addresses_that_a_cuda_graph_would_have_recorded(device):
    run = Run(convnet(1).to(device, memory_format=torch.channels_last), optim.AdamW)

    def state():
        return [v for each in run.optimizer.state.values() for v in each.values() if torch.is_tensor(v)]

    run.train()
    saved, values, recorded = run.save(), [each.clone() for each in state()], state()
    run.train()
    run.restore(saved)
    assert [each.data_ptr() for each in state()] == [each.data_ptr() for each in recorded]
    assert all(map(torch.equal, recorded, values))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_state_of_other_types_resumes(dtype):
    models = (holding(z=nn.Parameter(torch.randn(5, dtype=dtype))) for _ in range(2))
    assert_resumes(*(Run(model, OPTIMIZERS["SGD"], distance) for model in models))


@pytest.mark.parametrize("make", [optim.Adagrad, optim.SparseAdam])
def test_sparse_embeddings_resume(make):
    def loss(model):
        return model(torch.tensor([1, 3, 3])).square().sum()

    assert_resumes(*(Run(nn.Embedding(5, 2, sparse=True), make, loss) for _ in range(2)))


def test_a_scheduler_and_held_groups_still_steer_the_optimizer_after_a_restore():
    run = Run(convnet(1), OPTIMIZERS["SGD"])
    scheduler, group = optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5), run.optimizer.param_groups[0]
    run.train()
    saved = run.save()
    scheduler.step()
    run.restore(saved)
    run.train()
    scheduler.step()
    assert run.optimizer.param_groups[0]["lr"] == 0.0025
    group["lr"] = 0.0
    before = run.adapter.tensors()["3.weight"]
    assert (run.train()["3.weight"] == before).all()


def test_several_optimizers_each_get_their_own_state():
    def run(seed):
        model = convnet(seed)
        both = [OPTIMIZERS["SGD"](model[0].parameters()), optim.Adam(model[3].parameters())]
        fitting(model).backward()
        for optimizer in both:
            optimizer.step()
        return adapt(model, both), both[0].state[model[0].weight], both[1].state[model[3].weight]

    (source, sgd, adam), (target, _, _) = run(1), run(2)
    target.load_optimizer(source.optimizer_state())
    restored = [array.tolist() for array in target.optimizer_state().tensors.values()]
    assert sgd["momentum_buffer"].tolist() in restored and adam["exp_avg"].tolist() in restored


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda parameters: None, "has none"),
        (OPTIMIZERS["SGD"], "for Adam of 6 tensors, and this node has SGD of 6 tensors"),
        (lambda parameters: optim.Adam(list(parameters)[:2]), "Adam of 2 tensors"),
        (lambda parameters: optim.Adam(list(parameters)[::-1]), "other tensors or other settings"),
        (partial(optim.Adam, amsgrad=True), "other tensors or other settings"),
    ],
    ids=["none", "kind", "count", "order", "amsgrad"],
)
def test_state_that_would_break_the_next_step_is_refused(make, message):
    run = Run(convnet(1), optim.Adam)
    run.train()
    with pytest.raises(ValueError, match=message):
        Run(convnet(1), make).restore(run.save())


def test_a_scheduler_passed_as_the_optimizer_is_refused():
    model = convnet(1)
    with pytest.raises(UsageError, match="not StepLR"):
        adapt(model, optim.lr_scheduler.StepLR(optim.Adam(model.parameters()), 1))


def with_state(state):
    return lambda outline: json.dumps([{**json.loads(outline)[0], "state": state}])


DAMAGED_OUTLINES = {
    "not JSON": lambda outline: outline[:-1],
    "not a list": lambda outline: "3",
    "no kind": lambda outline: "[{}]",
    "deep JSON": lambda outline: "[" * 100_000,
    "deep state": with_state(json.loads("[" * 40 + "]" * 40)),
    "no such tensor": with_state({"tensor": "99"}),
    "one tensor twice": with_state(
        {"dict": [[0, {"dict": [[key, {"tensor": "0"}] for key in ("step", "b")]}]]}
    ),
    "not complex": with_state({"complex": "0"}),
    "not a dict": with_state(3),
}
if torch.__version__ >= "1.12":  # from then on, Adam fails only after it has taken the state
    DAMAGED_OUTLINES["no step"] = with_state({"dict": [[0, {"dict": [["exp_avg", {"tensor": "1"}]]}]]})


@pytest.mark.parametrize("damage", DAMAGED_OUTLINES.values(), ids=list(DAMAGED_OUTLINES))
def test_a_damaged_outline_is_refused_and_changes_nothing(damage):
    run, twin = Run(convnet(1), optim.Adam), Run(convnet(1), optim.Adam)
    assert_same(run.train(), twin.train())
    state = run.save()[1]
    with pytest.raises(ValueError, match=r"^(it is damaged|torch cannot load it) "):
        run.adapter.load_optimizer(OutlinedState(damage(state.outline), state.tensors))
    assert_same(run.train(), twin.train())


def test_state_from_before_a_layer_was_unfrozen_can_still_be_returned_to():
    def head_only():
        return Run(convnet(1), lambda parameters: optim.Adam(list(parameters)[4:]))

    run, twin = head_only(), head_only()
    for each in (run, twin):
        each.train()
    saved = run.save()
    for each in (run, twin):
        each.model.zero_grad()
        each.optimizer.add_param_group({"params": each.model[0].parameters()})
    run.train()
    run.restore(saved)
    assert_same(run.train(), twin.train())
