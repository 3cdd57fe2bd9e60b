"""`node.batches`: whose learning rate it is, and how many samples a batch has."""

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.utils.data import DataLoader

from gossipfl.adapters.portable.batches import until_done
from gossipfl.errors import UsageError


class Node:
    def __init__(self, budget):
        self.budget, self.counts, self.warnings = budget, [], []
        self.step = self.counts.append

    progress = property(lambda self: sum(self.counts) / self.budget)
    done = property(lambda self: self.progress >= 1)

    def batches(self, loader, samples, optimizer=None):
        count = lambda: sum(self.counts)  # noqa: E731
        return until_done(self, loader, optimizer, samples, count, lambda: 0, self.warnings.append)


def sgd(rate):
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], rate)


def by_hand(optimizer):
    optimizer.param_groups[0]["lr"] = 0.0
    return lambda: optimizer.param_groups[0].update(lr=optimizer.param_groups[0]["lr"] + 0.01)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: LambdaLR(optimizer, lambda step: min(step / 10, 1)).step,
        lambda optimizer: OneCycleLR(optimizer, 0.1, total_steps=31).step,
        by_hand,
    ],
)
def test_a_loop_with_its_own_schedule_keeps_its_rates_and_is_told_once(schedule):
    def rates(batches_of):
        optimizer, found = sgd(0.1), []
        step = schedule(optimizer)
        for _ in batches_of(optimizer):
            found.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            step()
        return found

    node = Node(30)
    assert rates(lambda optimizer: node.batches([torch.ones(1)], 1, optimizer)) == rates(lambda _: range(30))
    assert ["leaves it alone" in text for text in node.warnings] == [True]


@pytest.mark.parametrize("steps", [3, 30])
def test_a_rate_that_stays_zero_is_reported_once(steps):
    node = Node(steps)
    list(node.batches([torch.ones(1)], 1, sgd(0.0)))
    assert ["has been 0 at every step" in text for text in node.warnings] == [True]


IMAGES = (torch.ones(3, 8, 8),) * 4


@pytest.mark.parametrize(
    "batch",
    [
        (torch.ones(4, 8), torch.ones(4)),
        (torch.ones(128, 4, 8), torch.ones(4)),
        (torch.ones(35, 4), torch.ones(35, 4)),
        IMAGES,
        (IMAGES, ({"boxes": torch.ones(3, 4)},) * 4),
        {"img": torch.ones(4, 3, 8, 8), "cls": torch.ones(11, 1)},
        ([torch.ones(4, 8)] * 2, torch.ones(4)),
        ["a", "b", "c", "d"],
    ],
)
def test_a_batch_of_four_counts_as_four_however_it_is_laid_out(batch):
    node = Node(40)
    list(node.batches([batch] * 10, 40))
    assert node.counts == [4] * 10


def test_a_data_loader_knows_its_batches_down_to_the_last():
    node = Node(10)
    list(node.batches(DataLoader(range(10), 4, collate_fn=lambda _: torch.ones(35, 7)), 10))
    assert node.counts == [4, 4, 2]


def test_a_stream_of_batches_whose_parts_disagree_is_refused():
    with pytest.raises(UsageError, match=r"Call node.step"):
        list(Node(10).batches(iter([(torch.ones(9, 3), torch.ones(4))]), 10))
