"""Whose work reaches the result, and who waits for whom, where links and roles are unequal."""

import asyncio
import contextlib
import itertools

import numpy as np
import pytest
import torch

from gossipfl.adapters.factory import adapt
from gossipfl.net.transport import Target
from gossipfl.node.model.enrolment import Enrolment
from gossipfl.options.definitions import NodeOptions
from testbed.virtual_node import VirtualNetwork, VirtualNode, run_virtually

pytestmark = pytest.mark.slow

STEP = 0.03
SLOW = 16_000  # bytes a second, at which a whole model comes within the timeout
SIDE = 200


def now():
    return asyncio.get_running_loop().time()


class Linked(VirtualNode):
    """`rate(a, b)` gives the bytes a second between two ranks: 0 for no link, or None for the usual."""

    async def transmit(self, channel, data):
        rate = self.rate(self.rank, channel.other._node.rank)
        await (asyncio.sleep(len(data) / rate) if rate else super().transmit(channel, data))

    def open(self, target):
        peer = self.network.nodes.get(target.id)
        return super().open(Target("absent", ()) if peer and self.rate(self.rank, peer.rank) == 0 else target)


def play(folder, size, rate, life):
    async def fleet():
        network, options = VirtualNetwork(), NodeOptions(wait_for=size, no_mdns=True, log_level="error")
        nodes = [Linked(network, options, folder / str(rank), rank, 0.002) for rank in range(size)]
        for rank, node in enumerate(nodes):
            node.rank, node.rate = rank, rate

        async def live(node):
            found = await life(node)
            await node.finish()
            await node.leave()
            return found

        return await asyncio.wait_for(asyncio.gather(*map(live, nodes)), 400)

    return run_virtually(fleet())


def one_slow_node(slow):
    return lambda a, b: SLOW if slow in (a, b) else None


def two_rooms(a, b):
    return None if a // 3 == b // 3 else SLOW if {a, b} == {2, 3} else 0


@pytest.mark.parametrize(
    ("size", "rate"),
    [*((3, one_slow_node(rank)) for rank in range(3)), pytest.param(6, two_rooms, marks=pytest.mark.long)],
)
def test_work_of_full_rank_crosses_a_slow_link_before_the_result_is_made(tmp_path, size, rate):
    steps = np.random.default_rng(0).normal(0, 1e-3, (size, SIDE, SIDE)).astype(np.float32)

    async def life(node):
        model = {"w": np.zeros((SIDE, SIDE), np.float32)}
        await node.enrol(Enrolment(adapt(model, None), 1000, data_id=str(node.rank)))
        for _ in range(30):
            await asyncio.sleep(10 * STEP)
            model["w"] += steps[node.rank]
            node.mailbox.step(10)
        return model

    result = play(tmp_path, size, rate, life)[0]["w"]
    shares = [size * np.vdot(result, step) / np.vdot(step, step) / 30 for step in steps]
    assert shares == pytest.approx([1] * size, abs=0.15)


@pytest.mark.parametrize(("rate", "away"), [(one_slow_node(None), 6), (one_slow_node(2), 0)])
def test_a_follower_keeps_no_trainer_waiting_and_is_kept_up_to_date(tmp_path, rate, away):
    async def life(node):
        model, waits = {"w": np.zeros((SIDE, SIDE), np.float32)}, [0]
        samples = 0 if node.rank == 2 else 1000
        await node.enrol(Enrolment(adapt(model, None), samples, data_id=str(node.rank), waits_for_links=True))
        if not samples:
            await node.mailbox.wait(asyncio.sleep(400 * STEP))
            return model["w"][0].mean()
        for step in range(450):
            with node.mailbox.away() if (node.rank, step) == (1, 100) else contextlib.nullcontext():
                await asyncio.sleep(STEP + away * ((node.rank, step) == (1, 100)))
            model["w"][node.rank] += 1e-3
            node.mailbox.step(10)
            began = now()
            await node.mailbox.until_pulled()
            waits.append(now() - began)
        return max(waits)

    longest_wait, _, followed = play(tmp_path, 3, rate, life)
    assert longest_wait < (3 if away else 0.5) and followed > (0.1 if away else 0)


def layers():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(64, 64, bias=False) for name in "gd"})
    for weight in model.parameters():
        weight.data.zero_()
    return model


def test_a_relay_that_ended_early_does_not_bring_its_old_weights_back(tmp_path):
    async def life(node):
        model = layers()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        await node.enrol(Enrolment(adapt(model, optimizer), 1000, data_id=str(node.rank)))
        for _ in range(500 if node.rank else 150):
            await asyncio.sleep(STEP)
            model["g"].weight.data += 1e-3
            model["d"].weight.data[node.rank] += 1e-3
            node.mailbox.step(10)
        return model["g"].weight.data, float(model["g"].weight.data.mean())

    _, (result, at_its_end), _ = play(tmp_path, 3, lambda a, b: 0 if {a, b} == {1, 2} else None, life)
    assert float(result.mean()) == pytest.approx(at_its_end, rel=0.05)


def test_weights_that_change_without_a_gradient_are_mixed_during_training(tmp_path, monkeypatch):
    monkeypatch.setattr("gossipfl.weights.layout._SMALL_VALUES", 100)  # so that no exchange is dense

    async def life(node):
        model = layers()
        model["d"].requires_grad_(False)
        await node.enrol(Enrolment(adapt(model, None), 1000, data_id=str(node.rank)))
        for _, name in itertools.product(range(150), "gd"):
            await asyncio.sleep(STEP)
            model[name].weight.data[node.rank] += 1e-3
            node.mailbox.step(10)
        return model["d"].weight.data.clone()

    first, second = play(tmp_path, 2, one_slow_node(None), life)
    assert (first - second).abs().max() < 0.01 < first.max()
