import numpy as np
import pytest
import torch
from torch import nn

from gossipfl.adapters.factory import adapt
from gossipfl.learning.default import DefaultRule
from gossipfl.learning.rule import FinishedMix
from gossipfl.learning.tuning import Tuning
from gossipfl.protocol.records import State
from gossipfl.weights.pull import Pull
from tests.protocol.helpers import row

STEPS = 1000


class Node:
    """Its one weight swings between 4 and 6, and its last step throws it to 100."""

    def __init__(self, *, optimizer=True, epochs=0, their_data="b"):
        self.model, self.epochs, self.their_data = nn.Linear(1, 1, bias=False), epochs, their_data
        adapter = adapt(self.model, torch.optim.SGD(self.model.parameters(), 0.1) if optimizer else None)
        self.rule = DefaultRule(adapter, Tuning(), None)
        for self.steps in range(STEPS):
            self.model.weight.data.fill_(4 + self.steps % 2 * 2)
            self.pull(State.TRAINING, State.TRAINING, by=0)
        self.model.weight.data.fill_(100)

    def pull(self, ours=State.FINISHING, theirs=State.FINISHING, *, by=1, mid_training=False):
        me = row("a", state=ours, samples=10, data_id="a", epochs=self.epochs)
        plan = self.rule.plan(me, [row("b", state=theirs, samples=10, data_id=self.their_data)], 1)
        pull = Pull(0.5, {"weight": np.full((1, 1), by, np.float32)})
        self.rule.apply(FinishedMix(pull, plan, mid_training=mid_training), self.steps)
        return self.model.weight.item()


def test_once_no_node_trains_the_average_takes_the_weights_place_before_the_pull_and_only_once():
    node = Node()
    assert node.pull(theirs=State.TRAINING) == 101
    assert node.pull(mid_training=True) == 102
    assert node.pull() == pytest.approx(6, abs=0.05)
    assert node.pull() == pytest.approx(7, abs=0.05)


@pytest.mark.parametrize("how", [{"optimizer": False}, {"epochs": 5}, {"their_data": "a"}])
def test_there_is_none_without_an_optimizer_with_a_budget_or_on_the_same_data(how):
    assert Node(**how).pull() == 101


def test_an_average_that_the_model_has_left_behind_is_not_loaded():
    alone, replaced, follower = Node(), Node(), Node()
    alone.steps += STEPS // 20
    replaced.rule.model_replaced(diverged=False)
    follower.pull(State.FOLLOWING, State.TRAINING, by=0)
    assert [node.pull() for node in (alone, replaced, follower)] == [101] * 3
