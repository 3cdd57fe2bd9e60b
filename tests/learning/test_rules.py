import math

import numpy as np
import pytest
import torch
from torch import nn

from gossipfl.adapters.factory import adapt
from gossipfl.learning.default import DefaultRule
from gossipfl.learning.plain import PlainAveraging
from gossipfl.learning.rule import FinishedMix, MixPlan
from gossipfl.learning.tuning import Tuning
from gossipfl.node.mailbox import Mailbox
from gossipfl.observe.logs import make_log
from gossipfl.weights.pull import Pull
from tests.adapters.models import each_device
from tests.protocol.helpers import row


class Node:
    def __init__(self, device="cpu", plain=False, **tuning):
        self.model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.BatchNorm1d(2)).to(device)
        self.model[2].eval()  # frozen by the user
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        adapter, self.mailbox = adapt(self.model, self.optimizer), Mailbox()
        log = make_log("warning", "text")
        self.rule = (
            PlainAveraging(adapter, Tuning()) if plain else DefaultRule(adapter, Tuning(**tuning), log)
        )
        self.mailbox.follow_steps(self.rule)

    def pull(self, *, skewed=True, progress=0.7, data_differs=True, peer_holds=False, trend=0.0):
        pull, plan = Pull(0.5, {"0.bias": np.ones(2, np.float32)}), MixPlan(trend, data_differs, skewed)
        self.rule.apply(FinishedMix(pull, plan, None, progress, peer_holds), self.mailbox.steps)
        self.mailbox.step(10)

    def meet_neighbours(self, rate=0.05, **how):
        self.optimizer.param_groups[0]["lr"] = 0.1
        self.pull(progress=how.get("progress", 0.7), data_differs=False)
        self.optimizer.param_groups[0]["lr"] = rate
        self.pull(**how)

    def modes(self):
        return [layer.training for layer in self.model]

    def carried_on(self):
        """How much of a movement by 1 in eight steps is added again at the next pull."""
        before = self.model[0].weight.data.add_(1).clone()
        self.mailbox.step(80, 8)
        self.pull(trend=0.5)
        return float((self.model[0].weight.data - before).mean())


def test_under_skew_statistics_are_held_late_in_a_run_and_released_after_it():
    node = Node()
    node.meet_neighbours(progress=0.4)
    assert node.modes() == [True, True, False]
    node.meet_neighbours()
    assert node.modes() == [True, False, False]
    node.model[1].train()
    node.mailbox.step(10)
    assert node.modes() == [True, False, False]
    node.rule.training_ended()
    node.pull(progress=1, peer_holds=True)
    assert node.modes() == [True, True, False]


@pytest.mark.parametrize(
    ("options", "pull"),
    [
        ({}, {"skewed": False}),
        ({}, {"data_differs": False}),
        ({}, {"rate": 0.1}),
        ({"hold_from": math.inf}, {}),
        ({"plain": True}, {}),
    ],
)
def test_statistics_are_left_alone_when_data_are_even_the_rate_is_constant_or_the_user_says_so(options, pull):
    node = Node(**options)
    node.meet_neighbours(**pull)
    assert node.modes() == [True, True, False]


def test_a_node_that_sees_no_skew_holds_them_too_once_a_peer_does():
    node = Node()
    node.meet_neighbours(skewed=False)
    assert node.model[1].training
    node.pull(skewed=False, peer_holds=True)
    assert not node.model[1].training


def test_a_larger_budget_releases_the_statistics_and_divergence_does_so_for_good():
    node = Node()
    node.meet_neighbours()
    node.meet_neighbours(progress=0.3)
    assert node.model[1].training
    node.meet_neighbours()
    assert not node.model[1].training
    node.rule.model_replaced(diverged=True)
    node.meet_neighbours()
    assert node.model[1].training


def test_a_loop_that_resets_the_layers_at_every_step_is_told_that_they_are_not_held(capsys):
    node = Node()
    node.meet_neighbours()
    for _ in range(20):
        node.model[1].train()
        node.mailbox.step(10)
    assert node.model[1].training and "calls model.train() at every step" in capsys.readouterr().err


def test_the_rule_works_whatever_torchs_default_type_and_mode():
    node = Node()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            node.meet_neighbours()
    finally:
        torch.set_default_dtype(torch.float32)
    assert node.modes() == [True, False, False]


@each_device
def test_the_trend_goes_on_until_the_model_is_replaced(device):
    node = Node(device)
    assert [node.carried_on() for _ in range(3)] == pytest.approx([0, 0.5, 0.75], abs=1e-5)
    node.rule.model_replaced(diverged=False)
    assert node.carried_on() == 0


def test_plain_averaging_applies_each_pull_and_adds_nothing():
    node = Node(plain=True)
    before = node.model[0].bias.detach().clone()
    assert [node.carried_on() for _ in range(3)] == [0, 0, 0] and torch.allclose(
        node.model[0].bias, before + 3
    )
    ours, peers = row("a", speed=1000.0, progress=0.99), [row("b", speed=1.0)]
    assert (node.rule.plan(ours, peers, 1.0), node.rule.weight(ours, peers)) == (MixPlan(), 100)
